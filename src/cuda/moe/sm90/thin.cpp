#include "cuda/moe/sm90/thin.h"

#include "cuda/moe/sm90/thin_params.h"
#include "cuda/runtime/scratch.h"
#include "cuda/runtime/tensor_map.h"

namespace blockscale::gpu::sm90 {
namespace {

using thin_experts::Params;

static_assert(kMaxExperts <= thin_moe::Choice::kMaxExperts);

template <class AnyProjection>
bool is_packed_for_fp8(const AnyProjection& projection) {
  const auto* packed = std::get_if<PackedView>(&projection.weight);
  return packed != nullptr && packed->input_format == InputFormat::kFp8 &&
         projection.activations == Activations::kFp8;
}

bool is_fp8_in_squares(const SharedProjection& projection) {
  const auto* fp8 = std::get_if<Fp8View>(&projection.weight);
  return fp8 != nullptr && fp8->block_rows == 128 && fp8->matrices == 1 &&
         ByteStack(*fp8, 1, 0).suits_tma() && projection.activations == Activations::kFp8;
}

template <class AnyExperts>
bool are_packed_for_fp8(const AnyExperts& experts) {
  return is_packed_for_fp8(experts.gate_up) && is_packed_for_fp8(experts.down) &&
         experts.weight_order == GateUpOrder::kInterleaved;
}

bool has_thin_formats(const MoeProblem& problem) {
  const Experts& experts = problem.experts;
  const auto* x = std::get_if<MatrixView>(&problem.x);
  if (x == nullptr || x->dtype != DType::kBFloat16 || !rows_are_aligned(*x, 16) ||
      (x->rows > 1 && (x->row_stride < 0 || x->row_stride > kMaxDimension))) {
    return false;
  }
  if (!are_packed_for_fp8(experts) || experts.gate_up.bias.data != nullptr ||
      experts.down.bias.data != nullptr) {
    return false;
  }
  const std::optional<SharedExpert>& shared = problem.shared;
  return !shared || are_packed_for_fp8(*shared) ||
         (is_fp8_in_squares(shared->gate_up) && is_fp8_in_squares(shared->down));
}

// Whether the kernels can do the router's work themselves.
bool is_thin(const RouteArguments& router) {
  return router.logits.dtype == DType::kFloat32 && router.score != Score::kSoftmax &&
         router.kept_groups == router.groups;
}

// Its sums are not those of the five steps, so batch invariance excludes it.
std::optional<plan::ThinMoePlan> find_plan(const Stream& stream, const Options& options,
                                           const MoeProblem& problem) {
  const RowSource& source = problem.source;
  const std::optional<RouteArguments>& router = problem.router;
  if (options.batch_invariant || source.is_masked || source.experts == 0 ||
      problem.experts.activation_kind != ActivationKind::kSwiGlu || !has_thin_formats(problem) ||
      (router && !is_thin(*router))) {
    return std::nullopt;
  }
  const bool chooses = router && router->given_ids.data == nullptr;
  const plan::ThinMoeShape shape{
      .tokens = source.tokens,
      .top_k = source.top_k(),
      .hidden = problem.hidden,
      .width = problem.width,
      .shared_width = problem.shared_width,
      .is_shared_fp8 = problem.shared && is_fp8_in_squares(problem.shared->down),
      .has_router = router.has_value(),
      .ranked_experts = chooses ? static_cast<int>(router->logits.columns) : 0,
      .sms = usable_sms(stream, options)};
  const std::optional<plan::ThinMoePlan> plan = plan::plan_thin_moe(shape);
  return plan && plan::prefers_thin_moe(shape) ? plan : std::nullopt;
}

void set_weights(Params& params, const Projection& routed, const SharedProjection* shared,
                 GateUpOrder shared_order) {
  params.packed[0] = describe_weights(std::get<PackedView>(routed.weight), routed.steps.data);
  if (shared == nullptr) return;
  if (const auto* fp8 = std::get_if<Fp8View>(&shared->weight)) {
    params.shared_map = row_pair_map(ByteStack(*fp8, 1, 0), shared_order == GateUpOrder::kHalves);
    params.shared_fp8 = *fp8;
    params.shared_order = shared_order;
  } else {
    params.packed[1] = describe_weights(std::get<PackedView>(shared->weight), 0);
  }
}

}  // namespace

bool try_thin_moe(const Stream& stream, const Target& target, const MoeProblem& problem) {
  const std::optional<plan::ThinMoePlan> plan = find_plan(stream, target.options, problem);
  if (!plan) return false;
  const ChunkSize size(problem, true);
  const bool is_given = problem.workspace != nullptr;
  const Scratch own(target.context, stream, is_given ? 0 : size.bytes());
  const ExpertWorkspace memory = size.lay_out(is_given ? problem.workspace : own.as<void>());
  const RowSource& source = problem.source;
  const int shared_width = problem.shared_width;
  Params params{};
  params.early_stages = plan->early_stages;
  params.late_stages = plan->late_stages;
  params.tokens = source.tokens;
  params.top_k = source.top_k();
  params.experts = source.experts;
  params.routing = source.routing;
  params.router = problem.router.value_or(RouteArguments{});
  params.ids = problem.router ? problem.router->given_ids : source.routing.ids;
  params.x = std::get<MatrixView>(problem.x);
  params.h[0] = {memory.middle, DType::kBFloat16, source.rows(), problem.width, problem.width};
  params.h[1] = {memory.shared_middle, DType::kBFloat16, source.tokens, shared_width, shared_width};
  params.out = problem.out;
  params.activation = problem.experts.activation;

  const std::optional<SharedExpert>& shared = problem.shared;
  params.launch = plan->gate_up;
  set_weights(params, problem.experts.gate_up, shared ? &shared->gate_up : nullptr,
              shared ? shared->weight_order : GateUpOrder::kInterleaved);
  params.slab_reciprocal = ~0U / static_cast<uint32_t>(params.packed[0].slabs) + 1;
  thin_experts::launch_gate_up(stream, params);
  params.launch = plan->down;
  set_weights(params, problem.experts.down, shared ? &shared->down : nullptr,
              GateUpOrder::kInterleaved);
  thin_experts::launch_down(stream, params);
  return true;
}

}  // namespace blockscale::gpu::sm90
