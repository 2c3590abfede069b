// Sorts a chunk's rows by expert, and cuts them into tiles. One block does it all.
//
// The order within an expert is that of atomic additions. No result depends on it.
#pragma once

#include "core/moe/layer.h"
#include "core/moe/routing.h"
#include "cuda/device/block_scan.cuh"
#include "cuda/device/elementwise.cuh"

namespace blockscale::gpu {

struct Sorting {
  RowSource source;
  RowPlan plan;
  Items pairs;    // of a token and a slot
  int tile_rows;  // a multiple of 16, or 0

  __device__ int pair_count() const { return static_cast<int>(pairs.count); }
};

// The ids of a thread's next pairs, with their loads in flight together.
template <int kThreads>
struct IdBatch {
  static constexpr int kSize = 8;

  // As they lie in memory. A GPU waits for a load only when it first computes with it.
  uint32_t low[kSize] = {};
  uint32_t high[kSize] = {};
  int first;  // of the block's

  __device__ IdBatch(const Sorting& sorting, int first_pair, int end) : first(first_pair) {
    const IdView& view = sorting.source.routing.ids;
    const int64_t gap = view.row_stride - sorting.source.top_k();
    const bool is_long = view.type == IdType::kInt64;
    BS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (first + i * kThreads >= end) break;
      const int pair = smaller<int>(first + i * kThreads + threadIdx.x, end - 1);
      const int64_t index = gap == 0 ? pair : pair + sorting.pairs.row(pair) * gap;
      const uint32_t* words =
          static_cast<const uint32_t*>(view.data) + (is_long ? 2 * index : index);
      low[i] = words[0];
      if (is_long) high[i] = words[1];
    }
  }

  // Calls visit(pair, its expert). Up to the next multiple of kThreads, pairs have expert -1.
  template <class Visit>
  __device__ void for_each(const Sorting& sorting, Visit visit) const {
    BS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (first + i * kThreads >= sorting.pair_count()) break;
      const int pair = first + i * kThreads + threadIdx.x;
      const Routing& routing = sorting.source.routing;
      const int64_t id = routing.ids.type == IdType::kInt64
                             ? static_cast<int64_t>(uint64_t{high[i]} << 32 | low[i])
                             : static_cast<std::int32_t>(low[i]);
      visit(pair,
            local_expert(routing, sorting.source.experts, pair < sorting.pair_count() ? id : -1));
    }
  }
};

// An expert's tiles take even shares of its rows. Returns the largest.
__device__ __forceinline__ int write_tiles(RowTile all, RowTile* tiles) {
  const int share =
      all.siblings == 0 ? all.rows : round_up(ceil_div(all.rows, all.siblings + 1), 16);
#pragma unroll 1
  for (int i = 0; i <= all.siblings; ++i)
    tiles[i] = {all.expert, all.first_row + i * share, smaller(share, all.rows - i * share),
                all.siblings};
  return share;
}

// Waits for the prior kernel, and fills the plan but for its places. `starts`, in shared memory,
// gets each expert's first row. Calls visit(pair, its expert, its number among that expert's).
template <int kThreads, class Visit>
__device__ __forceinline__ void plan_rows(const Sorting& sorting, int* starts, Visit visit) {
  // One scan adds up rows in the low bits and tiles in the high ones.
  constexpr uint32_t kTile = 2 * ExpertWorkspace::kMostRows;
  static_assert(kMaxExperts + ExpertWorkspace::kMostRows / 16 < ~0U / kTile);
  __shared__ uint32_t warp_sums[32];
  const auto& [source, plan, pairs, tile_rows] = sorting;
  for (int e = threadIdx.x; e < source.experts; e += kThreads) starts[e] = 0;
  __syncthreads();
  wait_for_prior_kernel();
#pragma unroll 1
  for (int first = 0; first < sorting.pair_count(); first += IdBatch<kThreads>::kSize * kThreads) {
    IdBatch<kThreads>(sorting, first, sorting.pair_count())
        .for_each(sorting, [&](int pair, int expert) {
          visit(pair, expert, expert < 0 ? -1 : atomicAdd(&starts[expert], 1));
        });
  }
  uint32_t total = 0;
  int widest = 0;
#pragma unroll 1
  for (int first = 0; first < source.experts; first += kThreads) {
    __syncthreads();
    const int e = first + threadIdx.x;
    const int rows = e >= source.experts ? 0 : source.is_masked ? source.count(e) : starts[e];
    int tiles = rows > 0 && tile_rows > 0 ? 1 : 0;
    if (tiles > 0 && rows > tile_rows) tiles = ceil_div(rows, tile_rows);
    auto [before, sum] = block_scan<kThreads>(tiles * kTile + rows, warp_sums);
    before += total;
    total += sum;
    if (e >= source.experts) continue;
    const int start = source.is_masked ? e * source.tokens : before % kTile;
    starts[e] = start;
    plan.index[e] = source.is_masked ? rows : start;
    if (tiles > 0)
      widest =
          larger(widest, write_tiles({e, start, rows, tiles - 1}, plan.tiles + before / kTile));
  }
  widest = block_max(widest);
  if (threadIdx.x != 0) return;
  plan.index[source.experts] = total % kTile;
  *plan.summary = {static_cast<int>(total % kTile), static_cast<int>(total / kTile), widest};
}

}  // namespace blockscale::gpu
