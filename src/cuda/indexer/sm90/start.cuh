// How a block of the logits kernel finds its share of the work.
#pragma once

#include "cuda/device/block_scan.cuh"
#include "cuda/indexer/sm90/queries.cuh"

namespace blockscale::gpu::sm90 {

// Every block adds up all entries' work, and finds where its own run starts. All loops have the
// same length in every thread; after others, ptxas would keep nothing in uniform registers.
template <class C>
__device__ __forceinline__ plan::Share find_share(const LogitsParams& params,
                                                  LogitsStorage<C>& shared) {
  const plan::LogitsPlan& plan = params.plan;
  const auto cost_of = [&](int entry) -> uint32_t {
    const plan::RowRun rows = plan.rows_of(entry);
    plan::Span span;
#pragma unroll 2
    for (int i = 0; i < plan.entry_rows; ++i)
      span.include(params.problem.ranges.of(
          smaller(rows.first + smaller(i, rows.count - 1), plan.rows - 1)));
    if (rows.count < 1) return entry < plan.entries ? 1 : 0;
    return span.cost(plan);
  };
  int entry = threadIdx.x * params.thread_entries;
  uint32_t mine = 0;
  const bool has_entries = __any_sync(~0U, entry < plan.entries);
#pragma unroll 1
  for (int i = 0; has_entries && i < params.thread_entries; ++i) mine += cost_of(entry + i);
  const auto [before, total] = block_scan<C::kThreads>(mine, shared.warp_costs);
  if (plan::WholeBlocks::may_suit(plan, total, gridDim.x)) {
    constexpr uint32_t kVeto = 1 << 16;
    const plan::WholeBlocks own(plan, mine, total, gridDim.x);
    const Scanned blocks =
        block_scan<C::kThreads>(own.is_too_slow ? kVeto : own.count, shared.warp_blocks);
    if (__any_sync(~0U, blocks.total < kVeto)) {
      const uint32_t place = blockIdx.x - blocks.before;
      if (place < own.count) shared.share = own.share(plan, entry, place);
      __syncthreads();
      return blockIdx.x < blocks.total ? shared.share : plan::Share{};
    }
  }
  const uint32_t each = __float2uint_ru(__fmul_ru(__uint2float_ru(total), params.share));
  uint32_t skipped = blockIdx.x * each - before;
  const bool is_mine = skipped < mine;
#pragma unroll 1
  for (int i = 1; i < params.thread_entries && __any_sync(~0U, is_mine); ++i) {
    const uint32_t cost = cost_of(entry);
    if (skipped >= cost) skipped -= cost, ++entry;
  }
  if (is_mine) shared.share = {entry, static_cast<int>(skipped), static_cast<int>(each)};
  __syncthreads();
  return blockIdx.x * each < total ? shared.share : plan::Share{};
}

// Finding a block's pages takes over a microsecond, in which memory would idle. So four warps bring
// the first lengths, table entries and queries into the L2, and for a small batch some pages of
// each sequence. The prior kernel may yet change which pages count; then only a prefetch is lost.
__device__ __forceinline__ void prefetch_start(const LogitsParams& params, int warp) {
  constexpr int kSmallBatch = 32;
  constexpr int kBlockPages = 6;
  constexpr int kPageStep = 3;
  constexpr int kLineNumbers = 32;
  const indexer::LogitsProblem& problem = params.problem;
  const indexer::KeySource& keys = problem.keys;
  const indexer::BlockTable& table = keys.table;
  if (table.pages == nullptr) return;
  const auto sequences = static_cast<uint32_t>(params.sequences);
  const uint32_t number = lane_index() * gridDim.x + blockIdx.x;
  if (warp == 0) {
    const int row = lane_index() * kLineNumbers;
    if (row < problem.rows()) prefetch_to_l2(problem.ranges.ends + row);
  } else if (warp == 1) {
    if (number * kLineNumbers < (sequences - 1) * table.stride + table.width)
      prefetch_to_l2(table.pages + number * kLineNumbers);
  } else if (warp == 2) {
    const auto heads = static_cast<uint32_t>(problem.heads());
    const int row = number / heads;
    if (row < problem.rows()) prefetch_head(problem.q, row, number % heads);
  } else if (warp == 3 && sequences <= kSmallBatch && lane_index() < kBlockPages) {
    const uint32_t sequence = number % sequences;
    const uint32_t index = number / sequences * kPageStep;
    if (index < table.width) {
      const int length = __ldcg(problem.ranges.ends + sequence * table.rows_per_sequence);
      const int page = __ldcg(table.pages + sequence * table.stride + index);
      if (static_cast<int>(index) * keys.paging.keys() < length && keys.has(page))
        prefetch_bytes_to_l2(keys.place(page, 0).codes,
                             indexer::page_bytes(keys.format, keys.paging.keys()));
    }
  }
  __syncwarp();
}

}  // namespace blockscale::gpu::sm90
