// Finds tiles by their number, when the sizes of the groups are known only on the device.
#pragma once

#include "core/tiling.h"

namespace blockscale::gpu {

// A whole warp walks together. Each lane holds one of 32 consecutive segments.
class TileWalk {
 public:
  __device__ TileWalk(const Groups& groups, const Tiling& tiling)
      : groups_(groups), tiling_(tiling) {}

  // `index` never falls from one call to the next. Only Grouping::kBatched reads no memory.
  __device__ Work find(int index) {
    if (groups_.kind == Grouping::kBatched) return tiling_.batched_work(groups_, index);
    unsigned beyond = 0;
    while ((beyond = __ballot_sync(~0U, index < end_)) == 0) {
      if (next_ >= groups_.segments()) return {};
      read_segments();
    }
    const auto found = [&](int value) { return __shfl_sync(~0U, value, __ffs(beyond) - 1); };
    const Segment segment{found(mine_.group), found(mine_.first_token), found(mine_.tokens)};
    const int count = found(count_);
    return tiling_.work(segment, count, index - (found(end_) - count * tiling_.row_tiles));
  }

 private:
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
    count_ = ceil_div(mine_.tokens, tiling_.tile_tokens);
    end_ = __shfl_sync(~0U, end_, 31) +
           scan(count_, [](int a, int b) { return a + b; }) * tiling_.row_tiles;
    next_ += 32;
  }

  const Groups& groups_;
  const Tiling& tiling_;
  int next_ = 0;  // the first segment not yet read
  Segment mine_ = {};
  int count_ = 0;  // of its token tiles
  int end_ = 0;    // the number of the tile after its last
};

}  // namespace blockscale::gpu
