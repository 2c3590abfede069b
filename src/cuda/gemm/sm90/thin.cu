// Thin products: up to 16 tokens of floats by FP8 and bfloat16 weights, as plan::ThinPlan divides
// them. Memory bounds them, so all else happens while the weights are on their way.
//
// The last warp fills a ring with stages of 256 bytes of 64 rows. Meanwhile both warpgroups prepare
// x. The first then multiplies, and sends each warp's sums for a slab to the inbox of the block
// that owns them. The second waits for its inbox, adds the ranks' sums in their order, and stores.
//
// Constant weights start to come before the prior kernel has ended, but only a few stages at a
// time: memory's queues would hold up that kernel's own loads.
//
// All threads arrive on the cluster's barrier at the start, and senders wait for it.
#include <bit>

#include "cuda/gemm/sm90/linear.h"
#include "cuda/gemm/sm90/thin.h"
#include "cuda/gemm/sm90/thin_input.cuh"
#include "cuda/gemm/sm90/thin_multiply.cuh"
#include "cuda/runtime/tensor_map.h"

namespace blockscale::gpu::sm90 {
namespace {

namespace ptx = cuda::ptx;

constexpr int kThreads = kThinWorkers + kWarpThreads;

// A block's stages, slab after slab.
struct StageWalk {
  const ThinBlock& block;
  int slab = 0;
  int stage = 0;

  __device__ bool has_ended() const { return slab == block.slabs; }
  __device__ int remaining() const { return (block.slabs - slab) * block.stages - stage; }
  __device__ void advance() {
    if (++stage == block.stages) stage = 0, ++slab;
  }

  // Calls visit(a box's number in the stage, its corner).
  template <class Visit>
  __device__ void for_each_box(Visit visit) const {
    const int columns = shared_tile::kRowBytes / (block.is_fp8 ? 1 : 2);
    BS_UNROLL
    for (int box = 0; box < 2; ++box) {
      const int corner[3] = {block.first_column + (2 * stage + box) * columns,
                             block.first_row + slab * slab::kRows, 0};
      visit(box, corner);
    }
  }
};

// Runs on one thread.
__device__ __forceinline__ void load_weights(const ThinParams& params, const ThinBlock& block) {
  constexpr int kPrefetchedStages = 2;  // more slow the prior kernel down by more than they gain
  // The next kernel most likely has constant weights too, and time to load them.
  const int handover_stages = params.constant_weights ? 6 : 2;
  const CUtensorMap& map = block.weight->values;
  auto& ring = block.header->ring;
  const uint64_t policy = l2_policy(Eviction::kFirst);
  StageWalk walk{block};
  ThinPosition position;
  const auto load_stage = [&] {
    ring.wait_until_empty(position);
    uint64_t* full = &ring.full[position.slot];
    arrive_expecting(full, ThinPlan::kStageBytes);
    walk.for_each_box([&](int box, const auto& corner) {
      load_box(block.slots + position.slot * ThinPlan::kStageBytes + box * ThinBlock::kBoxBytes,
               map, corner, full, policy);
    });
    walk.advance();
    position.advance(params.plan.slots);
  };
  if (!params.constant_weights) {
    StageWalk ahead = walk;
#pragma unroll 1
    for (int i = 0; i < kPrefetchedStages && !ahead.has_ended(); ++i, ahead.advance())
      ahead.for_each_box([&](int, const auto& corner) { prefetch_box_to_l2(map, corner); });
    wait_for_prior_kernel();
  }
#pragma unroll 1
  for (int i = 0; i < params.plan.slots && !walk.has_ended(); ++i) {
    if (const int earlier = i - params.plan.early_stages; params.constant_weights && earlier >= 0) {
      while (!ring.is_full({earlier, 0}) &&
             !ptx::mbarrier_test_wait_parity(&block.header->has_begun, 0))
        __nanosleep(20);
    }
    load_stage();
  }
  wait_for_prior_kernel();
  if (walk.remaining() <= handover_stages) allow_next_kernel();
#pragma unroll 1
  while (!walk.has_ended()) {
    load_stage();
    if (walk.remaining() <= handover_stages) allow_next_kernel();
  }
}

// A worker has one. Those beyond the weight's edges are zero.
class WeightScale {
 public:
  __device__ WeightScale(const ThinParams& params, const ThinBlock& block) : block_(block) {
    static_assert(ThinPlan::kMaxSlabs * kMaxScaleBlocks == kThinWorkers);
    const int column = block.first_column / kScaleColumns + index();
    const int row = (block.first_row + slab() * slab::kRows) / kScaleColumns;
    exists_ = block.is_fp8 && slab() < block.slabs && index() < block.scale_blocks &&
              column * kScaleColumns < params.x.columns;
    const ThinWeight& weight = *block.weight;
    const int64_t offset = row * weight.scale_row_stride + column * weight.scale_column_stride;
    address_ = static_cast<const char*>(weight.scales) +
               offset * (weight.scale_type == ScaleType::kFloat32 ? 4 : 1);
  }

  __device__ void prefetch() const {
    if (exists_) prefetch_to_l2(address_);
  }

  // A GPU waits for a load only when it first computes with it, so these two are called apart.
  __device__ uint32_t fetch() const {
    return exists_ ? load_scale_bits(block_.weight->scale_type, address_) : 0;
  }
  __device__ void store(uint32_t bits) const {
    block_.header->weight_scales[slab()][index()] =
        exists_ ? scale_to_float(block_.weight->scale_type, bits) : 0;
  }

 private:
  static __device__ int slab() { return threadIdx.x / kMaxScaleBlocks; }
  static __device__ int index() { return threadIdx.x % kMaxScaleBlocks; }

  const ThinBlock& block_;
  bool exists_;
  const char* address_;
};

template <int kWidth>
__device__ __forceinline__ float4& inbox_place(const ThinBlock& block, int slot, int octet) {
  return block.inbox[(slot * (kWidth / 8) + octet) * kWarpThreads + lane_index()];
}

template <int kWidth, bool kIsFp8>
__device__ __forceinline__ void multiply_and_send(const ThinParams& params, const ThinBlock& block,
                                                  int warp) {
  const plan::Exchange& exchange = params.exchange;
  uint64_t* has_sums = &block.header->has_sums;
  ThinPosition position;
#pragma unroll 1
  for (int slab = 0; slab < block.slabs; ++slab) {
    float sums[kWidth / 2] = {};
    multiply_slab<kWidth, kIsFp8>(params, block, slab, position, sums);
    const int piece = 4 * slab + warp;
    const int owner = exchange.owner(piece);
    BS_UNROLL
    for (int j = 0; j < kWidth / 8; ++j) {
      float4& place = inbox_place<kWidth>(block, piece - owner + blockIdx.x, j);
      const float4 quad = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
      if (exchange.split == 1) {
        place = quad;
      } else {
        store_to_rank(address_in_rank(&place, owner), quad, address_in_rank(has_sums, owner));
      }
    }
  }
  if (exchange.split == 1) ptx::mbarrier_arrive(has_sums);
}

template <int kWidth>
__device__ __forceinline__ void store_piece(const MutableMatrixView& out, int tokens, int row,
                                            const float (&results)[kWidth / 2]) {
  const int first_token = lane_index() % 4 * 2;
  const auto store_all = [&](auto convert) {
    auto* first = static_cast<decltype(convert(0))*>(out.data) + first_token * out.row_stride + row;
    BS_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
      const int token = i / 4 * 8 + i % 2;
      const int r = i / 2 % 2;
      store_if(first_token + token < tokens && row + 8 * r < static_cast<int>(out.columns),
               first + token * out.row_stride + 8 * r, convert(results[i]));
    }
  };
  if (out.dtype == DType::kBFloat16) {
    store_all([](float value) { return float_to_bf16(value); });
  } else if (out.dtype == DType::kFloat32) {
    store_all([](float value) { return value; });
  } else {
    store_all([](float value) { return float_to_fp16(value); });
  }
}

template <int kWidth>
__device__ __forceinline__ void add_and_store(const ThinParams& params, const ThinBlock& block,
                                              int warp) {
  const Epilogue epilogue = block.weight->epilogue;
  const int split = params.exchange.split;
  const int pieces = block.owned_pieces(params.exchange);
  const int rows = static_cast<int>(epilogue.out.columns);
  const auto row_of = [&](int owned, int r) {
    return block.first_row + (owned * split + static_cast<int>(blockIdx.x)) * 16 +
           lane_index() / 4 + 8 * r;
  };
  // Each lane fetches the terms of one row, for two of its warp's pieces.
  RowTerms terms[2];
  BS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int row = row_of(warp + 4 * (2 * i + lane_index() % 4 / 2), lane_index() % 2);
    terms[i] = row_terms(epilogue, fetch_row_terms(epilogue, smaller(row, rows - 1)));
  }
  if (pieces == 0) return;
  while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster,
                                        &block.header->has_sums, 0)) {
  }
#pragma unroll 1
  for (int turn = 0; warp + 4 * turn < pieces; ++turn) {
    const int owned = warp + 4 * turn;
    float sums[kWidth / 2] = {};
#pragma unroll 4
    for (int rank = 0; rank < split; ++rank) {
      BS_UNROLL
      for (int j = 0; j < kWidth / 8; ++j) {
        const float4 part = inbox_place<kWidth>(block, owned * split + rank, j);
        float* quad = sums + 4 * j;
        quad[0] += part.x, quad[1] += part.y, quad[2] += part.z, quad[3] += part.w;
      }
    }
    const RowTerms held = turn < 2 ? terms[0] : terms[1];
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const RowTerms own = {__shfl_sync(~0U, held.factor, turn % 2 * 2 + r, 4),
                            __shfl_sync(~0U, held.bias, turn % 2 * 2 + r, 4)};
      BS_UNROLL
      for (int n = 0; n < kWidth / 4; ++n) {
        float& sum = sums[n / 2 * 4 + 2 * r + n % 2];
        sum = finish(sum, own);
      }
    }
    store_piece<kWidth>(epilogue.out, params.x.rows, row_of(owned, 0), sums);
  }
}

template <int kWidth>
__device__ __forceinline__ void initialize(const ThinParams& params, const ThinBlock& block,
                                           int warp) {
  const int split = params.exchange.split;
  if (warp == kThinWorkers / kWarpThreads) {
    if (elect_one()) prefetch_tensor_map(block.weight->values);
    block.header->ring.initialize(1, 4);
    ptx::fence_proxy_async(ptx::space_shared);
  }
  if (threadIdx.x == 0) {
    uint64_t* has_sums = &block.header->has_sums;
    ptx::mbarrier_init(&block.header->has_begun, 1);
    ptx::mbarrier_init(has_sums, split == 1 ? kWarpgroupThreads : 1);
    if (split > 1) {
      arrive_expecting(has_sums, block.owned_pieces(params.exchange) * split * (16 * kWidth * 4));
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
  }
  __syncthreads();
  if (split > 1) ptx::barrier_cluster_arrive(ptx::sem_relaxed);
}

// A quarter of an SM has registers for five such warps.
template <int kWidth, bool kIdeal>
__global__ void __maxnreg__(96) thin_gemm_kernel(const __grid_constant__ ThinParams params) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t shared_bytes[];
  const ThinBlock block(params, shared_bytes);
  const int warp = uniform(threadIdx.x / kWarpThreads);
  const bool is_split = params.exchange.split > 1;
  initialize<kWidth>(params, block, warp);
  if (warp == kThinWorkers / kWarpThreads) {
    if (elect_one()) load_weights(params, block);
    __syncwarp();
    if (is_split) ptx::barrier_cluster_wait();
    return;
  }
  const WeightScale scale(params, block);
  const ThinInput<kWidth, kIdeal> input(params, block);
  scale.prefetch();
  input.prefetch();
  wait_for_prior_kernel();
  if (threadIdx.x == kThinWorkers - 1) ptx::mbarrier_arrive(&block.header->has_begun);
  const uint32_t scale_bits = scale.fetch();
  input.convert();
  scale.store(scale_bits);
  input.publish();
  if (is_split) ptx::barrier_cluster_wait();
  if (warp >= 4) {
    add_and_store<kWidth>(params, block, warp - 4);
  } else if (__any_sync(~0U, block.is_fp8)) {
    multiply_and_send<kWidth, true>(params, block, warp);
  } else {
    multiply_and_send<kWidth, false>(params, block, warp);
  }
}

std::optional<ByteStack> thin_values(const LinearProblem& product) {
  std::optional<ByteStack> values;
  if (!std::holds_alternative<MatrixView>(product.x)) return values;
  if (const auto* plain = std::get_if<MatrixView>(&product.weight)) {
    if (product.fp8_columns == 0) values.emplace(*plain, 1, 0);
  } else if (const auto* fp8 = std::get_if<Fp8View>(&product.weight)) {
    if (product.fp8_columns == kScaleColumns && fp8->block_rows == 128 && fp8->matrices == 1)
      values.emplace(*fp8, 1, 0);
  }
  return values && values->suits_tma() && !product.out_overlaps_x ? values : std::nullopt;
}

ThinWeight describe(const LinearProblem& product) {
  ThinWeight weight{};
  weight.values = matrix_map(*thin_values(product), slab::kRows);
  weight.epilogue = product.epilogue;
  if (const auto* fp8 = std::get_if<Fp8View>(&product.weight)) {
    weight.epilogue.weight_scales = fp8->global_scale;
    weight.scales = fp8->scales;
    weight.scale_row_stride = fp8->scale_row_stride;
    weight.scale_column_stride = fp8->scale_column_stride;
    weight.scale_type = fp8->scale_type;
  }
  return weight;
}

// Those are one launch too, if x needs no conversion and K no parts. TMA brings many tokens sooner.
bool is_faster_in_tiles(const SharedInputProblem& problem, const MatrixView& x) {
  return x.rows > ThinPlan::kMaxTokens / 2 && problem.products.size() == 1 && !problem.has_norm() &&
         problem.products.front().fp8_columns == 0 && is_ideal(x) &&
         x.columns <= plan::float32_part_columns(x.columns);
}

// Its sums are not those of the large tiles, so batch invariance excludes it.
std::optional<ThinPlan> find_plan(const Stream& stream, const Options& options,
                                  const SharedInputProblem& problem) {
  const auto* x = std::get_if<MatrixView>(&problem.products.front().x);
  if (x == nullptr || x->rows > ThinPlan::kMaxTokens || x->columns == 0 || options.batch_invariant)
    return std::nullopt;
  if (is_faster_in_tiles(problem, *x)) return std::nullopt;
  plan::ThinShape shape{static_cast<int>(x->rows), static_cast<int>(x->columns),
                        options.num_sms < stream.info().sms ? options.num_sms : 0};
  for (const LinearProblem& product : problem.products) {
    const std::optional<ByteStack> values = thin_values(product);
    if (!values) return std::nullopt;
    shape.weights.at(shape.count++) = {static_cast<int>(product.rows), values->element_bytes};
  }
  return plan::plan_thin(shape, device_facts(stream));
}

}  // namespace

bool try_thin_linear(const Stream& stream, const Target& target,
                     const SharedInputProblem& problem) {
  const std::optional<ThinPlan> plan = find_plan(stream, target.options, problem);
  if (!plan) return false;
  const auto& x = std::get<MatrixView>(problem.products.front().x);
  ThinParams params{
      .x = x,
      .norm = problem.has_norm() ? problem.norm : InputNorm{},
      .plan = *plan,
      .exchange = {4, plan->split},
      .token_shift = static_cast<int>(std::bit_width(static_cast<uint32_t>(x.rows - 1))),
      .constant_weights = target.context.constant_weights,
      .weights = {}};
  std::ranges::transform(problem.products, params.weights, describe);
  const bool ideal = is_ideal(x) && is_ideal(params.norm.weight);
  const auto kernel = plan->width == 8
                          ? (ideal ? thin_gemm_kernel<8, true> : thin_gemm_kernel<8, false>)
                          : (ideal ? thin_gemm_kernel<16, true> : thin_gemm_kernel<16, false>);
  void* argument = &params;
  launch_untyped(stream, reinterpret_cast<const void*>(kernel),
                 {dim3(plan->split, plan->clusters()), kThreads,
                  static_cast<std::size_t>(plan->shared_bytes()), plan->split},
                 &argument);
  return true;
}

}  // namespace blockscale::gpu::sm90
