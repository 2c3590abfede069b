// The router's operator.
#include "route.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

void route_op(const Tensor& weights, const Tensor& ids, const Tensor& logits, int64_t top_k,
              int64_t score, const OptionalTensor& bias, bool normalize, double scale,
              int64_t groups, int64_t kept_groups, int64_t group_score,
              const OptionalTensor& given_ids) {
  const Call call("route", logits);
  route(call.context(), route_arguments(call, weights, ids, logits, top_k, score, bias, normalize,
                                        scale, groups, kept_groups, group_score, given_ids));
}

}  // namespace

RouteArguments route_arguments(const Call& call, const Tensor& weights, const Tensor& ids,
                               const Tensor& logits, int64_t top_k, int64_t score,
                               const OptionalTensor& bias, bool normalize, double scale,
                               int64_t groups, int64_t kept_groups, int64_t group_score,
                               const OptionalTensor& given_ids) {
  const MatrixView matrix = read_only(call.matrix("logits", logits));
  const int64_t count = matrix.rows * top_k;
  return {
      .logits = matrix,
      .top_k = top_k,
      .score = to_choice("score", score, Score::kSoftmax),
      .weights = static_cast<float*>(call.contiguous("weights", weights, ScalarType::Float, count)),
      .ids = static_cast<std::int32_t*>(call.contiguous("ids", ids, ScalarType::Int, count)),
      .bias = read_only(call.row("bias", bias)),
      .normalize = normalize,
      .scale = static_cast<float>(scale),
      .kept_groups = kept_groups,
      .groups = groups,
      .given_ids = call.ids("ids", given_ids, matrix.rows, top_k),
      .group_score = to_choice("group score", group_score, GroupScore::kMax)};
}

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def((std::string("route(") + kRouteSchema + ") -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("route", TORCH_BOX(&route_op));
}

}  // namespace blockscale::bindings
