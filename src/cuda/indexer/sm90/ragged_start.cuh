// How a block of the kernel for ragged tokens finds its entries, by plan/ragged_plan.h.
#pragma once

#include "cuda/device/block_scan.cuh"
#include "cuda/indexer/raw_queries.cuh"
#include "cuda/indexer/sm90/config.cuh"
#include "plan/ragged_plan.h"

namespace blockscale::gpu::sm90 {

// `logits` is for the loaders and scorers. Its `thread_entries` counts the bundles of each warp.
struct RaggedParams {
  LogitsParams logits;
  indexer::RaggedLogitsProblem problem;
};

// A lane's token of a bundle, and the entry that it leads.
struct BundleLane {
  indexer::TokenKeys keys;
  plan::RaggedEntry entry;
};

// A whole warp calls this.
__device__ __forceinline__ BundleLane read_bundle(const RaggedParams& params, int bundle) {
  const indexer::RaggedRows& rows = params.problem.rows;
  const int lane = lane_index();
  const int row = bundle * plan::kBundleTokens + lane;
  indexer::TokenKeys keys = rows.scored_by(load_token(rows, smaller(row, rows.count - 1)));
  if (row >= rows.count) keys = {};
  const indexer::TokenKeys before{__shfl_up_sync(~0U, keys.request, 1),
                                  __shfl_up_sync(~0U, keys.count, 1)};
  const uint32_t breaks = __ballot_sync(~0U, !plan::continues(before, keys)) | 1;
  const int led = plan::rows_led_by(lane, breaks, params.logits.plan.most_rows());
  return {keys, {params.logits.plan, led, __shfl_sync(~0U, keys.count, lane + larger(led - 1, 0))}};
}

// Every block adds up all bundles' work. Its share counts from the first bundle of the warp in
// whose work it starts.
template <class C>
__device__ __forceinline__ plan::Share find_ragged_share(const RaggedParams& params,
                                                         LogitsStorage<C>& shared, int warp) {
  const int bundles = params.logits.thread_entries;
  const int first = warp * bundles;
  const bool has_rows = __any_sync(~0U, first * plan::kBundleTokens < params.problem.rows.count);
  uint32_t mine = 0;
#pragma unroll 1
  for (int i = 0; has_rows && i < bundles; ++i) mine += read_bundle(params, first + i).entry.cost();
  const auto [before, total] = block_scan<C::kThreads>(mine, shared.warp_costs);
  const uint32_t before_warp = __shfl_sync(~0U, before, 0);
  const plan::LogitsPlan plan =
      plan::with_ragged_entries(params.logits.plan, __syncthreads_count(mine > 0));
  if (__any_sync(~0U, bundles == 1 && plan::WholeBlocks::may_suit(plan, total, gridDim.x))) {
    constexpr uint32_t kVeto = 1 << 16;
    const plan::WholeBlocks own(plan, mine, total, gridDim.x);
    const Scanned blocks =
        block_scan<C::kThreads>(own.is_too_slow ? kVeto : own.count, shared.warp_blocks);
    if (__any_sync(~0U, blocks.total < kVeto)) {
      if (const uint32_t place = blockIdx.x - blocks.before; place < own.count) {
        plan::Share share = own.share(plan, first, place);
        share.skipped += before - before_warp;
        shared.share = share;
      }
      __syncthreads();
      return blockIdx.x < blocks.total ? shared.share : plan::Share{};
    }
  }
  const uint32_t each = __float2uint_ru(__fmul_ru(__uint2float_ru(total), params.logits.share));
  const uint32_t start = blockIdx.x * each;
  if (start - before < mine) {
    shared.share = {first, static_cast<int>(start - before_warp),
                    static_cast<int>(smaller(each, total - start))};
  }
  __syncthreads();
  return start < total ? shared.share : plan::Share{};
}

// Calls visit(rows, the range of the lane's row, pages, whether more may follow) for each entry
// that the block has pages of. The bundle is read anew for each, so that the scorers keep their
// registers.
template <class Visit>
__device__ __forceinline__ void for_each_ragged_entry(const RaggedParams& params, plan::Share share,
                                                      Visit visit) {
  const int lane = lane_index();
  int passed = 0;  // of the bundle's tokens
#pragma unroll 1
  while (__any_sync(~0U, !plan::is_spent(share) &&
                             share.entry * plan::kBundleTokens < params.problem.rows.count)) {
    const auto [keys, entry] = read_bundle(params, share.entry);
    const int cost = entry.cost();
    const indexer::Range own = entry.pages_in(share, warp_scan(cost) - cost);
    const uint32_t leaders = __ballot_sync(~0U, lane >= passed && own.start < own.end);
    const int leader = larger(__ffs(leaders) - 1, 0);
    const auto from_leader = [&](int value) { return __shfl_sync(~0U, value, leader); };
    const plan::RowRun rows{from_leader(keys.request), share.entry * plan::kBundleTokens + leader,
                            from_leader(entry.rows)};
    const indexer::Range pages{from_leader(own.start), from_leader(own.end)};
    const int count = __shfl_sync(~0U, keys.count, (leader + lane) % kWarpThreads);
    passed = leader + 1;
    const plan::Share next = plan::after_bundle(share, __reduce_add_sync(~0U, cost));
    if (__popc(leaders) <= 1) share = next, passed = 0;
    if (leaders != 0)
      visit(rows, indexer::Range{0, lane < rows.count ? count : 0}, pages, !plan::is_spent(share));
  }
}

// The head's two lines of the L2, and its weight.
__device__ __forceinline__ void prefetch_raw_head(const indexer::RaggedLogitsProblem& problem,
                                                  int token, int head) {
  prefetch_to_l2(problem.head_of(token, head));
  prefetch_to_l2(problem.head_of(token, head) + indexer::kPlainValues);
  if (head % 8 == 0) prefetch_chunk<false>(problem.q.weights, token, head);
}

__device__ __forceinline__ void prefetch_turns(const float* turns) {
  prefetch_to_l2(turns);
  prefetch_to_l2(turns + attention::kRotaryPairs);
}

// As prefetch_start(), while the prior kernel ends: the tokens, their queries and rotations, the
// start of their tables, and for a small batch some pages. What it reads may yet change, so it is
// checked before it makes an address; then only a prefetch is lost. The block waits for these
// loads, so none depends on another: a page is read on the guess that token t is of request t.
// `warp` counts from the last one, since the first ones have a small batch's bundles.
__device__ __forceinline__ void prefetch_ragged_start(const RaggedParams& params, int warp) {
  constexpr int kSmallBatch = 32;
  constexpr int kBlockPages = 6;
  constexpr int kPageStep = 3;
  const indexer::RaggedLogitsProblem& problem = params.problem;
  const indexer::RaggedRows& rows = problem.rows;
  const indexer::KeySource& keys = problem.keys;
  const auto count = static_cast<uint32_t>(rows.count);
  const uint32_t number = lane_index() * gridDim.x + blockIdx.x;
  if (warp == 0) {
    const auto heads = static_cast<uint32_t>(problem.heads());
    if (number < count) prefetch_token(rows, number);
    if (number / heads < count)
      prefetch_raw_head(problem, rows.first + number / heads, number % heads);
  } else if (warp == 1 && lane_index() < kBlockPages) {
    const int row = number % count;
    const int index = number / count * kPageStep;
    const auto entry_of = [&](int request) {
      return keys.table.pages + request * keys.table.stride + index;
    };
    const int guess = smaller(rows.first + row, rows.requests - 1);
    const int page = index < keys.table.width ? __ldcg(entry_of(guess)) : -1;
    const indexer::TokenPlace token = load_token<true>(rows, row);
    const indexer::TokenKeys scored = rows.scored_by(token);
    if (index * keys.paging.keys() < scored.count) {
      if (index == 0) prefetch_turns(attention::rope_row(problem.q.rope, token.position));
      if (scored.request != guess) {
        prefetch_to_l2(entry_of(scored.request));
      } else if (count <= kSmallBatch && keys.has(page)) {
        prefetch_bytes_to_l2(keys.place(page, 0).codes,
                             indexer::page_bytes(keys.format, keys.paging.keys()));
      }
    }
  }
  __syncwarp();
}

}  // namespace blockscale::gpu::sm90
