// The Hopper kernel for ragged tokens. Its loaders, scorers and barriers are those of logits.cu, so
// a logit has the same bits. It differs in finding its entries on the device, and in rotating and
// quantizing their queries on the way into shared memory.
#include "cuda/device/elementwise.cuh"
#include "cuda/indexer/sm90/loader.cuh"
#include "cuda/indexer/sm90/logits.h"
#include "cuda/indexer/sm90/queries.cuh"
#include "cuda/indexer/sm90/ragged_start.cuh"
#include "cuda/indexer/sm90/scorer.cuh"

namespace blockscale::gpu::sm90 {
namespace {

using namespace blockscale::indexer;

// As QueryStager, but one half of a tile at a time: raw values and rotations fill the registers.
template <class C>
class RawQueryStager {
 public:
  __device__ RawQueryStager(const RaggedParams& params, LogitsStorage<C>& shared, int warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup) {}

  // `count` rows from `first` on, as far as they exist.
  __device__ __forceinline__ void prefetch(int first, int count) const {
    const RaggedLogitsProblem& problem = params_.problem;
    count = smaller(count, problem.rows.count - first);
    const int token = problem.rows.first + first;
    BS_UNROLL
    for (int half = 0; half < 2 * C::kMostTiles; half += C::kScorers / kHalfHeads) {
      const plan::Head head =
          params_.logits.plan.head_at(half + threadIdx.x / kHalfHeads, lane_index());
      if (exists(head, count)) prefetch_raw_head(problem, token + head.row, head.number);
    }
    if (static_cast<int>(threadIdx.x) < count)
      prefetch_turns(problem.turns_of(token + threadIdx.x));
    __syncwarp();
  }

  __device__ __forceinline__ void stage(plan::RowRun rows, const Range& range) {
    const int halves = uniform(2 * params_.logits.plan.tiles_of(rows.count));
    if (is_first_ && halves > C::kWarpgroups) prefetch(rows.first, rows.count);
    if (!is_first_) named_barrier(kScorersBarrier, C::kScorers);  // the last ones are not in use
#pragma unroll 1
    for (int half = warpgroup_; half < halves; half += C::kWarpgroups) stage_half(rows, half);
    publish_entry(params_.logits, shared_, rows.first, range, is_first_);
    is_first_ = false;
  }

 private:
  using Head = typename C::Key;

  __device__ bool exists(plan::Head head, int rows) const {
    return head.row < rows && head.number < params_.problem.heads();
  }

  __device__ __forceinline__ void stage_half(plan::RowRun rows, int half) {
    const RaggedLogitsProblem& problem = params_.problem;
    const int place = threadIdx.x % 128 / 4;
    const plan::Head head = params_.logits.plan.head_at(half, place);
    const bool is_real = exists(head, rows.count);
    const int token = problem.rows.first + rows.first + (is_real ? head.row : 0);
    const int number = is_real ? head.number : 0;
    const float* turns = problem.turns_of(token);
    QueryChunk chunks[Head::kRuns];
    BS_UNROLL
    for (int run = 0; run < Head::kRuns; ++run)
      chunks[run] = {is_real, problem.head_of(token, number), turns, Head::run_start(run)};
    const uint32_t weight_bits = load_bits(problem.q.weights, token, number);

    float values[Head::kRuns][kChunk];
    uint32_t amax = 0;
    BS_UNROLL
    for (int run = 0; run < Head::kRuns; ++run) {
      chunks[run].rotated(values[run]);
      amax = larger(amax, chunk_amax(values[run]));
    }
    amax = larger(amax, __shfl_xor_sync(~0U, amax, 1));
    const InputScale scale = query_scale(larger(amax, __shfl_xor_sync(~0U, amax, 2)));
    Head quarter;
    BS_UNROLL
    for (int run = 0; run < Head::kRuns; ++run)
      quarter.set_run(run, encode_fp8(values[run], scale.value, scale.inverse));
    store_head(shared_, half, place, quarter);
    const float weight = element_to_float(problem.q.weights.dtype, weight_bits);
    const float folded = is_real ? problem.folded(weight, scale.value) : 0;
    if (threadIdx.x % 4 == 0)
      store_weight(shared_, half, place, DType::kFloat32, float_bits(folded));
  }

  const RaggedParams& params_;
  LogitsStorage<C>& shared_;
  int warpgroup_;
  bool is_first_ = true;
};

template <class C>
__global__ void __maxnreg__(C::kRegisters)
    ragged_logits_kernel(const __grid_constant__ RaggedParams params) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t shared_bytes[];
  auto& shared = *static_cast<LogitsStorage<C>*>(
      __cvta_shared_to_generic(uniform(shared_address(shared_bytes))));
  const int warp = uniform(threadIdx.x / kWarpThreads);

  prefetch_ragged_start(params, C::kThreads / kWarpThreads - 1 - warp);
  prepare_loads(params.logits, shared, warp);
  begin_kernel();
  plan::Share share = find_ragged_share(params, shared, warp);
  share = {uniform(share.entry), uniform(share.skipped), uniform(share.left)};
  if (warp >= 4 * C::kWarpgroups) {
    shrink_registers<C::kLoaderRegisters>();
    const int warpgroup = warp - 4 * C::kWarpgroups;
    PageLoader<C> loader(params.logits, shared, warpgroup);
    if (warpgroup < C::kWarpgroups) {
      for_each_ragged_entry(params, share, [&](plan::RowRun rows, Range, Range pages, bool) {
        loader.load(rows.family, pages);
      });
    }
  } else {
    grow_registers<C::kScorerRegisters>();
    RawQueryStager<C> stager(params, shared, warp / 4);
    Scorer<C> scorer(params.logits, shared, warp);
    const auto score = [&](plan::RowRun rows, Range range, Range pages, bool has_more) {
      stager.stage(rows, range);
      // The next entry most often is as large as this one.
      if (has_more) stager.prefetch(rows.first + rows.count, rows.count);
      scorer.score(rows.count, pages);
    };
    for_each_ragged_entry(params, share, score);
  }
}

template <Operand kOperand, Rows kRows>
void launch_as(const Stream& stream, int blocks, RaggedParams params) {
  using C = LogitsConfig<kOperand, KeyFormat::kFp8, kRows>;
  params.logits.thread_entries = ceil_div(params.problem.rows.count, C::kThreads);
  launch(stream, ragged_logits_kernel<C>, {dim3(blocks), C::kThreads, sizeof(LogitsStorage<C>)},
         params);
}

// What the loaders and scorers need of the problem.
LogitsProblem without_queries(const RaggedLogitsProblem& problem) {
  const RaggedRows& rows = problem.rows;
  MatrixView shape;
  shape.rows = rows.count;
  shape.columns = problem.heads();
  return {{KeyFormat::kFp8, shape},
          problem.keys,
          {nullptr, nullptr, rows.limit},
          problem.precision,
          problem.out,
          rows.start_of(1),
          rows.limit};
}

}  // namespace

bool takes(const RaggedLogitsProblem& problem) {
  const LogitsProblem plain = without_queries(problem);
  const plan::RaggedEntry dearest(plan::LogitsPlan(plain), 1, problem.rows.limit);
  return takes(plain) && int64_t{problem.rows.count} * dearest.cost() < kMaxDimension;
}

void logits(const Stream& stream, const Options& options, const RaggedLogitsProblem& problem) {
  const int blocks = usable_sms(stream, options);
  RaggedParams params{make_params(without_queries(problem), blocks), problem};
  // With more tokens than requests, several entries may read a page.
  if (problem.rows.count > problem.rows.requests) params.logits.eviction = Eviction::kNormal;
  params.logits.plan.staging_cost = plan::staging_cost(params.logits.plan, blocks);
  const bool is_fast = problem.precision == Precision::kFast;
  auto* run =
      is_fast ? launch_as<Operand::kE4m3, Rows::kApart> : launch_as<Operand::kFp16, Rows::kApart>;
  if (params.logits.plan.is_paired)
    run = is_fast ? launch_as<Operand::kE4m3, Rows::kPaired>
                  : launch_as<Operand::kFp16, Rows::kPaired>;
  run(stream, blocks, params);
}

}  // namespace blockscale::gpu::sm90
