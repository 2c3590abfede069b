// Sorts a chunk's rows by expert, and cuts them into tiles. One block does it all.
//
// The order within an expert is that of atomic additions. No result depends on it.
#pragma once

#include <cub/block/block_scan.cuh>

#include "core/expert_layer.h"
#include "core/routing.h"
#include "cuda/common/elementwise.cuh"

namespace blockscale::gpu {

struct Sorting {
  RowSource source;
  RowPlan plan;
  Items pairs;    // of a token and a slot
  int tile_rows;  // a multiple of 16, or 0

  __device__ int expert_of(int pair) const {
    return local_expert(source.routing, source.experts,
                        load_id(source.routing.ids, pairs.row(pair), pairs.position(pair)));
  }
};

// Calls visit(pair, its expert) for the thread's share, with many loads in flight.
template <int kThreads, class Visit>
__device__ __forceinline__ void for_each_pair(const Sorting& sorting, Visit visit) {
  constexpr int kBatch = kThreads > kFlatThreads ? 8 : 1;
  const auto count = static_cast<int>(sorting.pairs.count);
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    int64_t ids[kBatch];
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int pair = smaller(first + i * kThreads, count - 1);
      ids[i] = load_id(sorting.source.routing.ids, sorting.pairs.row(pair),
                       sorting.pairs.position(pair));
    }
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < count)
        visit(first + i * kThreads,
              local_expert(sorting.source.routing, sorting.source.experts, ids[i]));
    }
  }
}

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

// Fills the plan but for its positions. `starts`, in shared memory, gets each expert's first row.
template <int kThreads>
__device__ __forceinline__ void plan_rows(const Sorting& sorting, int* starts) {
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  const auto& [source, plan, pairs, tile_rows] = sorting;
  if (!source.is_masked) {
    for (int e = threadIdx.x; e < source.experts; e += kThreads) starts[e] = 0;
    __syncthreads();
    for_each_pair<kThreads>(sorting, [&](int, int expert) {
      if (expert >= 0) atomicAdd(&starts[expert], 1);
    });
  }
  uint64_t total = 0;  // tiles in the high half, rows in the low one
  int widest = 0;
#pragma unroll 1
  for (int first = 0; first < source.experts; first += kThreads) {
    __syncthreads();
    const int e = first + threadIdx.x;
    const int rows = e >= source.experts ? 0 : source.is_masked ? source.count(e) : starts[e];
    const int tiles = tile_rows == 0 ? 0 : ceil_div(rows, tile_rows);
    uint64_t before = 0;
    uint64_t sum = 0;
    Scan(scan_storage).ExclusiveSum(static_cast<uint64_t>(tiles) << 32 | rows, before, sum);
    before += total;
    total += sum;
    if (e >= source.experts) continue;
    starts[e] = source.is_masked ? e * source.tokens : static_cast<int>(before);
    plan.index[e] = source.is_masked ? rows : starts[e];
    if (tiles > 0)
      widest =
          larger(widest, write_tiles({e, starts[e], rows, tiles - 1}, plan.tiles + (before >> 32)));
  }
  widest = block_max(widest);
  if (threadIdx.x != 0) return;
  plan.index[source.experts] = static_cast<int>(total);
  *plan.summary = {static_cast<int>(total), static_cast<int>(total >> 32), widest};
}

}  // namespace blockscale::gpu
