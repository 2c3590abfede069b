// The router's arguments, for its own operator and for routed_moe's.
#pragma once

#include "tensors.h"

namespace blockscale::bindings {

inline constexpr const char* kRouteSchema =
    "Tensor(c!) weights, Tensor(d!) ids, Tensor logits, SymInt top_k, int score, Tensor? bias,"
    " bool normalize, float route_scale, SymInt groups, SymInt kept_groups, int group_score,"
    " Tensor? given_ids";

RouteArguments route_arguments(const Call& call, const Tensor& weights, const Tensor& ids,
                               const Tensor& logits, std::int64_t top_k, std::int64_t score,
                               const OptionalTensor& bias, bool normalize, double scale,
                               std::int64_t groups, std::int64_t kept_groups,
                               std::int64_t group_score, const OptionalTensor& given_ids);

}  // namespace blockscale::bindings
