// Finds tiles by their number, when the sizes of the groups are known only on the device.
#pragma once

#include "core/gemm/tiling.h"
#include "cuda/ptx/sm80.cuh"

namespace blockscale::gpu {

// A whole warp walks together. Each lane holds one of 32 consecutive segments.
class TileWalk {
 public:
  __device__ TileWalk(const Groups& groups, const Tiling& tiling)
      : groups_(groups), tiling_(tiling) {}

  // `index` never falls from one call to the next. Only Grouping::kBatched reads no memory.
  __device__ Work find(int index) {
    if (groups_.kind == Grouping::kBatched) return tiling_.batched_work(groups_, index);
    const unsigned beyond = walk_to(index);
    if (beyond == 0) return {};
    const auto found = [&](int value) { return __shfl_sync(~0U, value, __ffs(beyond) - 1); };
    const Segment segment{found(mine_.group), found(mine_.first_token), found(mine_.tokens)};
    const int count = token_tiles(segment);
    Work work = tiling_.work(segment, count, index - (found(end_) - count * tiling_.row_tiles));
    if (groups_.kind == Grouping::kIndexed) work.tokens = without_padding(work);
    return work;
  }

  // The prior kernel may still be writing the index; then only a prefetch is lost.
  __device__ void prefetch(int block, int blocks) const {
    constexpr int kLineNumbers = 32;
    const int first = (block + blocks * static_cast<int>(threadIdx.x % 32)) * kLineNumbers;
    if (groups_.kind == Grouping::kIndexed && first < groups_.tokens)
      prefetch_to_l2(groups_.index + first);
  }

  // Brings the first 1024 counts or offsets into the L1 at once, and not one round after another.
  __device__ void touch_index() const {
    const int first = threadIdx.x * 8;
    const bool is_short = groups_.kind == Grouping::kMasked || groups_.kind == Grouping::kOffsets;
    if (is_short && first < smaller(groups_.count, 1024)) prefetch_to_l1(groups_.index + first);
  }

  // How many tiles there are, or `most` if more. The walk stays where it is.
  __device__ int count(int most) const {
    TileWalk ahead = *this;
    ahead.walk_to(most);
    return smaller(__shfl_sync(~0U, ahead.end_, 31), most);
  }

 private:
  // The lanes whose segments end beyond that tile; none if it does not exist.
  __device__ unsigned walk_to(int index) {
    unsigned beyond = 0;
    while ((beyond = __ballot_sync(~0U, index < end_)) == 0) {
      if (groups_.kind == Grouping::kIndexed && __shfl_sync(~0U, mine_.group, 31) < 0)
        skip_padding();
      if (next_ >= groups_.segments()) break;
      read_segments();
    }
    return beyond;
  }

  __device__ int token_tiles(const Segment& segment) const {
    return quotient(segment.tokens + tiling_.tile_tokens - 1, tiling_.tile_tokens);
  }

  // A tile keeps at least one token, since none would mean the end.
  __device__ int without_padding(const Work& work) const {
    int end = 1;
#pragma unroll 4
    for (int token = threadIdx.x % 32; token < work.tokens; token += 32)
      end = groups_.index[work.token + token] < 0 ? end : token + 1;
    return __reduce_max_sync(~0U, end);
  }

  // At decode sizes, engines leave hundreds of runs unused.
  __device__ void skip_padding() {
    int first = groups_.segments();
#pragma unroll 4
    for (int run = next_ + static_cast<int>(threadIdx.x % 32); run < groups_.segments(); run += 32)
      first = groups_.index[run * kIndexedRun] < 0 ? first : smaller(first, run);
    next_ = __reduce_min_sync(~0U, first);
  }

  // Neighbouring runs of one group become one segment, so that a tile may span them.
  __device__ void join_runs() {
    const unsigned lane = threadIdx.x % 32;
    const int group = mine_.tokens > 0 ? mine_.group : -1;
    const bool is_first = __shfl_up_sync(~0U, group, 1) != group || lane == 0;
    const unsigned later = __ballot_sync(~0U, is_first) >> lane >> 1;
    const int runs = later == 0 ? 32 - lane : __ffs(later);
    mine_.tokens = is_first && group >= 0
                       ? smaller(runs * kIndexedRun, groups_.tokens - mine_.first_token)
                       : 0;
  }
  template <class Combine>
  static __device__ int scan(int value, Combine combine) {
    BS_UNROLL
    for (unsigned distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0U, value, distance);
      if (threadIdx.x % 32 >= distance) value = combine(before, value);
    }
    return value;
  }

  __device__ void read_segments() {
    const int number = next_ + static_cast<int>(threadIdx.x % 32);
    const bool exists = number < groups_.segments();
    int start = 0;
    if (groups_.kind == Grouping::kOffsets) {
      start =
          larger(exists ? groups_.least_start(number) : 0, __shfl_sync(~0U, mine_.first_token, 31));
      start = scan(start, [](int a, int b) { return larger(a, b); });
    }
    mine_ = exists ? groups_.segment(number, start) : Segment{};
    if (groups_.kind == Grouping::kIndexed) join_runs();
    end_ = __shfl_sync(~0U, end_, 31) +
           scan(token_tiles(mine_), [](int a, int b) { return a + b; }) * tiling_.row_tiles;
    next_ += 32;
  }

  const Groups& groups_;
  const Tiling& tiling_;
  int next_ = 0;  // the first segment not yet read
  Segment mine_ = {};
  int end_ = 0;  // the number of the tile after its last
};

}  // namespace blockscale::gpu
