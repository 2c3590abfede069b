// The indexer's Hopper kernel. One persistent block an SM follows plan::LogitsPlan.
//
// A page of 64 keys is wgmma's A operand, and 64 heads at a time, a tile, are its N. The warpgroups
// take pages in turn, and meet only when the entry changes. The loaders join pages of 32 keys in
// pairs, so all else knows only pages of 64.
//
// With one tile, memory bounds the kernel; with more than two in 16 bits, the tensor cores do.
#include "cuda/indexer/sm90/logits.h"

#include "cuda/indexer/fill_logits.cuh"
#include "cuda/indexer/sm90/loader.cuh"
#include "cuda/indexer/sm90/scorer.cuh"
#include "cuda/indexer/sm90/start.cuh"
#include "cuda/runtime/launch.h"
#include "cuda/runtime/tensor_map.h"

namespace blockscale::gpu::sm90 {
namespace {

using namespace blockscale::indexer;

// Calls visit(rows, the range of the lane's row, pages) for each entry that the block has pages of.
template <class Visit>
__device__ __forceinline__ void for_each_entry(const LogitsParams& params, plan::Share& share,
                                               Visit visit) {
#pragma unroll 1
  while (__any_sync(~0U, share.left > 0 && share.entry < params.plan.entries)) {
    const plan::RowRun rows = params.plan.rows_of(share.entry);
    const Range range =
        lane_index() < rows.count ? params.problem.ranges.of(rows.first + lane_index()) : Range{};
    plan::Span span;
    span.include(range);
    span = {__reduce_min_sync(~0U, span.start), __reduce_max_sync(~0U, span.end)};
    const Range pages = share.take(params.plan, span);
    if (__any_sync(~0U, pages.start < pages.end)) visit(rows, range, pages);
  }
}

template <class C>
__global__ void __maxnreg__(C::kRegisters)
    logits_kernel(const __grid_constant__ LogitsParams params) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t shared_bytes[];
  // Left to itself, ptxas keeps this address in each thread, and all that follows from it.
  auto& shared = *static_cast<LogitsStorage<C>*>(
      __cvta_shared_to_generic(uniform(shared_address(shared_bytes))));
  const int warp = uniform(threadIdx.x / kWarpThreads);

  prefetch_start(params, warp);
  prepare_loads(params, shared, warp);
  wait_for_prior_kernel();
  allow_next_kernel();
  plan::Share share = find_share(params, shared);
  share = {uniform(share.entry), uniform(share.skipped), uniform(share.left)};
  if (warp >= 4 * C::kWarpgroups) {
    shrink_registers<C::kLoaderRegisters>();
    const int warpgroup = warp - 4 * C::kWarpgroups;
    PageLoader<C> loader(params, shared, warpgroup);
    if (warpgroup < C::kWarpgroups) {
      for_each_entry(params, share, [&](plan::RowRun rows, Range, Range pages) {
        loader.load(rows.family, pages);
      });
    }
  } else {
    grow_registers<C::kScorerRegisters>();
    QueryStager<C> stager(params, shared, warp / 4);
    Scorer<C> scorer(params, shared, warp);
    for_each_entry(params, share, [&](plan::RowRun rows, Range range, Range pages) {
      stager.stage(rows, range);
      if (share.left > 0) stager.prefetch(params.plan.rows_of(share.entry));
      scorer.score(rows.count, pages);
    });
  }
  fill_unseen(params.problem);
}

template <class C>
void launch_as(const Stream& stream, int blocks, LogitsParams params) {
  static_assert(sizeof(LogitsStorage<C>) <= 227 * 1024);
  params.thread_entries = ceil_div(params.plan.entries, C::kThreads);
  launch(stream, logits_kernel<C>, {dim3(blocks), C::kThreads, sizeof(LogitsStorage<C>)}, params);
}

template <Operand kOperand, KeyFormat kFormat>
void launch_logits(const Stream& stream, int blocks, const LogitsParams& params) {
  const plan::LogitsPlan& plan = params.plan;
  auto* run = launch_as<LogitsConfig<kOperand, kFormat, Rows::kApart>>;
  if (plan.is_paired) {
    run = launch_as<LogitsConfig<kOperand, kFormat, Rows::kPaired>>;
  } else if (plan.tiles_of(plan.entry_rows) == 1) {
    run = launch_as<LogitsConfig<kOperand, kFormat, Rows::kSingle>>;
  }
  run(stream, blocks, params);
}

ByteStack codes_of(const LogitsProblem& problem) {
  const KeySource& keys = problem.keys;
  const bool is_paged = keys.table.pages != nullptr;
  const Fp8View first{is_paged ? keys.paging.keys() : problem.ranges.limit, code_bytes(keys.format),
                      keys.codes, keys.code_stride};
  return {first, keys.pages, is_paged ? keys.code_page_stride : 0};
}

}  // namespace

bool takes(const LogitsProblem& problem) {
  const Queries& q = problem.q;
  const plan::LogitsPlan plan(problem);
  const int64_t most_work =
      plan.entries * (ceil_div(int64_t{problem.ranges.limit}, kPageKeys) + plan.start_cost);
  return problem.keys.pages > 0 && codes_of(problem).suits_tma() && is_aligned(q.codes, 16) &&
         (q.row_stride | q.head_stride) % 16 == 0 &&
         larger(q.row_stride, q.head_stride) < kMaxDimension && most_work < kMaxDimension;
}

LogitsParams make_params(const LogitsProblem& problem, int blocks) {
  const plan::LogitsPlan plan(problem);
  const ByteStack codes = codes_of(problem);
  const int box_rows = problem.keys.paging.keys();
  const bool is_read_once = problem.keys.table.pages != nullptr && plan.family_entries == 1;
  return {problem.keys.format == KeyFormat::kFp8 ? matrix_map(codes, box_rows)
                                                 : plain_map(codes, box_rows),
          problem,
          plan,
          0,
          std::nextafter(1.0F / static_cast<float>(blocks), 2.0F),
          ceil_div(plan.rows, plan.family_rows),
          is_read_once ? Eviction::kFirst : Eviction::kNormal};
}

void logits(const Stream& stream, const Options& options, const LogitsProblem& problem) {
  const int blocks = usable_sms(stream, options);
  const LogitsParams params = make_params(problem, blocks);
  auto* run = problem.precision == Precision::kFast
                  ? launch_logits<Operand::kE4m3, KeyFormat::kFp8>
                  : launch_logits<Operand::kFp16, KeyFormat::kFp8>;
  if (problem.q.format == KeyFormat::kMxfp4) run = launch_logits<Operand::kBf16, KeyFormat::kFp8>;
  if (problem.keys.format == KeyFormat::kMxfp4)
    run = launch_logits<Operand::kBf16, KeyFormat::kMxfp4>;
  run(stream, blocks, params);
}

}  // namespace blockscale::gpu::sm90
