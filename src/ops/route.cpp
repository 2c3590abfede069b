#include "blockscale/route.h"

#include <cmath>

#include "core/moe/routing.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/route_checks.h"

namespace blockscale {
namespace {

void check_choice(const Checks& checks, const RouteArguments& arguments) {
  const int64_t experts = arguments.logits.columns;
  const int64_t groups = arguments.groups;
  checks.require(groups > 0 && experts % groups == 0, "groups must divide the ", experts,
                 " experts, got ", groups);
  checks.require(arguments.kept_groups > 0 && arguments.kept_groups <= groups,
                 "groups must keep from 1 to ", groups, ", got ", arguments.kept_groups);
  const bool is_given = arguments.given_ids.data != nullptr || arguments.logits.rows == 0;
  const int64_t most =
      is_given ? kMaxTopK : smaller(kMaxTopK, experts / groups * arguments.kept_groups);
  checks.require(arguments.top_k > 0 && arguments.top_k <= most, "top_k must be from 1 to ", most,
                 ", got ", arguments.top_k);
}

}  // namespace

void check_route(const Checks& checks, const RouteArguments& arguments) {
  const MatrixView& logits = arguments.logits;
  checks.view("logits", logits);
  checks.require(logits.columns > 0 && logits.columns <= kMaxExperts, "logits must have from 1 to ",
                 kMaxExperts, " experts, got ", logits.columns);
  check_choice(checks, arguments);
  checks.require(std::isfinite(arguments.scale), "scale must be finite, got ", arguments.scale);
  if (arguments.bias.data != nullptr) {
    checks.view("bias", arguments.bias);
    checks.has_shape("bias", arguments.bias, 1, logits.columns);
  }
  const Shape shape{logits.rows, arguments.top_k};
  if (arguments.given_ids.data != nullptr) checks.view("ids", arguments.given_ids, shape);
  const int64_t count = shape.rows * shape.columns;
  checks.memory("weights", arguments.weights, count, sizeof(float));
  checks.memory("ids", arguments.ids, count, sizeof(std::int32_t));
  const Extent weights = extent(arguments.weights, count, sizeof(float));
  const Extent ids = extent(arguments.ids, count, sizeof(std::int32_t));
  for (const Extent& input :
       {extent(logits), extent(arguments.bias), extent(arguments.given_ids, shape)}) {
    checks.require(!input.overlaps(weights) && !input.overlaps(ids) && !ids.overlaps(weights),
                   "the results must not overlap an input or each other");
  }
}

void route(const Context& context, const RouteArguments& arguments) {
  check_route(Checks("route", context), arguments);
  if (arguments.logits.rows > 0) dispatch(context, arguments);
}

}  // namespace blockscale
