#include "blockscale/moe.h"

#include <cmath>

#include "core/moe/layer.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/route_checks.h"

namespace blockscale {
namespace {

// Guides the choice of kernel when a masked layer's caller gives no hint.
constexpr int64_t kTypicalMaskedRows = 16;

Shape check_weight(const Checks& checks, const char* name, const WeightView& weight,
                   const Stacking& stacking) {
  const Shape shape = checks.stack(name, weight, stacking);
  checks.require(!std::holds_alternative<MatrixView>(weight), name, " must be quantized");
  checks.require(shape.columns > 0 && shape.columns % 16 == 0, name,
                 " must have K a positive multiple of 16, got shape [", shape.rows, ", ",
                 shape.columns, "]");
  return shape;
}

Shape check_projection(const Checks& checks, const char* name, const char* bias_name,
                       const Projection& projection, int64_t count) {
  const Shape shape = check_weight(checks, name, projection.weight, {count, projection.steps});
  checks.require(shape.rows * count <= kMaxDimension, name, " must have at most ", kMaxDimension,
                 " rows in all, got ", shape.rows * count);
  if (projection.bias.data != nullptr) {
    checks.view(bias_name, projection.bias);
    checks.has_shape(bias_name, projection.bias, count, shape.rows);
  }
  return shape;
}

void check_activation(const Checks& checks, const Experts& experts) {
  const ActivationKind kind = experts.activation_kind;
  checks.require(kind <= ActivationKind::kRelu2, "activation_kind must be an ActivationKind, got ",
                 static_cast<int>(kind));
  const SwiGlu& rule = experts.activation;
  checks.require(rule.limit > 0, "the activation's limit must be positive, got ", rule.limit);
  checks.require(std::isfinite(rule.alpha) && std::isfinite(rule.up_offset),
                 "the activation's alpha and up_offset must be finite, got ", rule.alpha, " and ",
                 rule.up_offset);
  checks.require(kind == ActivationKind::kSwiGlu ||
                     (std::isinf(rule.limit) && rule.alpha == 1 && rule.up_offset == 0),
                 "only SwiGLU takes a limit, alpha and up_offset, got ", rule.limit, ", ",
                 rule.alpha, " and ", rule.up_offset);
}

// Returns the shape of `down`.
Shape check_experts(const Checks& checks, const Experts& experts) {
  checks.require(experts.count >= 0 && experts.count <= kMaxExperts, "gate_up must have at most ",
                 kMaxExperts, " experts, got ", experts.count);
  const Shape up =
      check_projection(checks, "gate_up", "gate_up_bias", experts.gate_up, experts.count);
  const Shape down = check_projection(checks, "down", "down_bias", experts.down, experts.count);
  check_activation(checks, experts);
  const ActivationKind kind = experts.activation_kind;
  checks.require(down.rows == up.columns && down.columns * rows_per_channel(kind) == up.rows,
                 "down must be [H, I] for a gate_up of [", is_gated(kind) ? "2 I" : "I", ", H] = [",
                 up.rows, ", ", up.columns, "], got [", down.rows, ", ", down.columns, "]");
  return down;
}

// Returns its width.
int check_shared(const Checks& checks, const SharedExpert& shared, int64_t hidden,
                 ActivationKind kind) {
  const Shape up = check_weight(checks, "shared gate_up", shared.gate_up.weight, {});
  const Shape down = check_weight(checks, "shared down", shared.down.weight, {});
  checks.require(up.columns == hidden, "shared gate_up must have H = ", hidden,
                 " like the experts, got shape [", up.rows, ", ", up.columns, "]");
  checks.require(down.rows == hidden && down.columns * rows_per_channel(kind) == up.rows,
                 "shared down must be [H, I'] for a gate_up of [", is_gated(kind) ? "2 I'" : "I'",
                 ", H] = [", up.rows, ", ", up.columns, "], got [", down.rows, ", ", down.columns,
                 "]");
  return static_cast<int>(down.columns);
}

int64_t workspace_bytes(int64_t hidden, int64_t width, int64_t rows, int64_t shared_width) {
  // There may be a token to each row.
  return ExpertWorkspace::most_bytes(hidden, width, rows) +
         (shared_width > 0 ? ExpertWorkspace::most_shared_bytes(hidden, shared_width, rows) : 0);
}

// Fills in what both forms share, from the fields of `problem` that hold arguments.
void check_layer(const Checks& checks, int64_t matrices, MoeProblem& problem) {
  const Shape down = check_experts(checks, problem.experts);
  const Shape x = checks.stack("x", problem.x, {matrices, problem.x_steps});
  checks.require(x.columns == down.rows, "x must have H = ", down.rows,
                 " like the experts, got shape [", x.rows, ", ", x.columns, "]");
  if (const auto* fp8 = std::get_if<Fp8View>(&problem.x)) {
    checks.require(fp8->block_rows == 1, "x must have a scale for each row, got blocks of ",
                   fp8->block_rows, " rows");
  }
  checks.has_shape("out", problem.out, x.rows, x.columns);
  checks.output_stack("out", problem.out, matrices, problem.out_step);
  problem.hidden = static_cast<int>(down.rows);
  problem.width = static_cast<int>(down.columns);
  problem.source.experts = static_cast<int>(problem.experts.count);
  problem.source.tokens = static_cast<int>(x.rows);
  if (is_gated(problem.experts.activation_kind)) return;
  problem.experts.weight_order = problem.experts.bias_order = GateUpOrder::kInterleaved;
  if (problem.shared) problem.shared->weight_order = GateUpOrder::kInterleaved;
}

bool is_same_place(const MoeProblem& problem) {
  const auto* x = std::get_if<MatrixView>(&problem.x);
  const MutableMatrixView& out = problem.out;
  return x != nullptr && x->data == out.data && x->dtype == out.dtype &&
         (x->row_stride == out.row_stride || x->rows == 1) &&
         problem.x_steps.data == problem.out_step;
}

void check_overlaps(const Checks& checks, const Context& context, const MoeProblem& problem,
                    const char* name, const Extent& written, bool may_be_x) {
  const RowSource& source = problem.source;
  const Routing& routing = source.routing;
  const auto apart = [&](bool is_touched, const char* other) {
    checks.require(!is_touched, name, " must not overlap ", other);
  };
  const Stacking inputs{source.is_masked ? source.experts : 1, problem.x_steps};
  apart(!may_be_x && overlaps(written, problem.x, context.device_type, inputs),
        "x, unless out is a float x itself");
  for (const Projection* each : {&problem.experts.gate_up, &problem.experts.down}) {
    apart(overlaps(written, each->weight, context.device_type, {source.experts, each->steps}) ||
              written.overlaps(extent(each->bias)),
          "the experts");
  }
  if (problem.shared) {
    for (const SharedProjection* each : {&problem.shared->gate_up, &problem.shared->down})
      apart(overlaps(written, each->weight, context.device_type, {}), "the shared expert");
  }
  apart(written.overlaps(extent(source.counts, source.experts, sizeof(std::int32_t))), "counts");
  apart(written.overlaps(extent(routing.weights)), "weights");
  apart(written.overlaps(extent(routing.ids, {source.tokens, source.top_k()})), "ids");
  apart(written.overlaps(extent(routing.expert_map, routing.map_size, sizeof(std::int32_t))),
        "expert_map");
  if (const std::optional<RouteArguments>& router = problem.router) {
    apart(written.overlaps(extent(router->logits)) || written.overlaps(extent(router->bias)) ||
              written.overlaps(extent(router->given_ids, {source.tokens, source.top_k()})),
          "the router's inputs");
  }
}

// Blocks write them while others still read the layer's inputs.
void check_router_results(const Checks& checks, const Context& context, MoeProblem problem) {
  Routing& routing = problem.source.routing;
  const Extent results[2] = {extent(routing.weights),
                             extent(routing.ids, {routing.weights.rows, routing.weights.columns})};
  routing.weights.data = routing.ids.data = nullptr;
  for (const Extent& result : results)
    check_overlaps(checks, context, problem, "the router's results", result, false);
}

void check_and_dispatch(const Checks& checks, const Context& context, MoeProblem& problem,
                        const Workspace& workspace) {
  const RowSource& source = problem.source;
  const int64_t matrices = source.is_masked ? source.experts : 1;
  const Extent out = extent(read_only(problem.out), {matrices, {problem.out_step}});
  check_overlaps(checks, context, problem, "out", out, is_same_place(problem));
  if (workspace.data != nullptr) {
    const auto rows = larger<int64_t>(source.rows(), problem.shared ? source.tokens : 0);
    const int64_t needed =
        workspace_bytes(problem.hidden, problem.width, rows, problem.shared_width);
    checks.require(workspace.bytes >= needed, "workspace must have at least ", needed,
                   problem.shared ? " bytes with the shared expert, got " : " bytes, got ",
                   workspace.bytes);
    const Extent scratch = extent(workspace.data, needed, 1);
    check_overlaps(checks, context, problem, "workspace", scratch, false);
    checks.require(!scratch.overlaps(out), "workspace must not overlap out");
    problem.workspace = workspace.data;
  }
  if (source.tokens == 0 || matrices == 0) return;
  dispatch(context, problem);
}

void check_routing(const Checks& checks, const Routing& routing, int64_t tokens) {
  const int64_t top_k = routing.weights.columns;
  checks.view("weights", routing.weights);
  checks.has_shape("weights", routing.weights, tokens, top_k);
  checks.require(top_k <= kMaxTopK, "ids must have at most ", kMaxTopK, " slots a token, got ",
                 top_k);
  checks.view("ids", routing.ids, {tokens, top_k});
  checks.require(routing.first_expert >= 0, "first_expert must not be negative, got ",
                 routing.first_expert);
  checks.require(routing.map_size >= 0, "map_size must not be negative, got ", routing.map_size);
  checks.memory("expert_map", routing.expert_map, routing.map_size, sizeof(std::int32_t));
  checks.require(std::isfinite(routing.scale), "scale must be finite, got ", routing.scale);
}

MoeProblem checked_problem(const Checks& checks, const MoeArguments& arguments) {
  MoeProblem problem{.experts = arguments.experts,
                     .source = {.is_masked = false, .routing = arguments.routing},
                     .x = arguments.x,
                     .out = arguments.out,
                     .shared = arguments.shared};
  check_layer(checks, 1, problem);
  if (problem.shared) {
    problem.shared_width =
        check_shared(checks, *problem.shared, problem.hidden, problem.experts.activation_kind);
  }
  RowSource& source = problem.source;
  check_routing(checks, source.routing, source.tokens);
  const auto sharers = larger<int64_t>(larger(source.experts, 1), source.routing.map_size);
  source.expected_rows = static_cast<int>(smaller(ceil_div(source.rows(), sharers), kMaxDimension));
  return problem;
}

}  // namespace

void moe(const Context& context, const MoeArguments& arguments) {
  const Checks checks("moe", context);
  MoeProblem problem = checked_problem(checks, arguments);
  check_and_dispatch(checks, context, problem, arguments.workspace);
}

void routed_moe(const Context& context, const RouteArguments& router,
                const MoeArguments& arguments) {
  const Checks checks("routed_moe", context);
  check_route(checks, router);
  checks.require(arguments.routing.weights.data == nullptr && arguments.routing.ids.data == nullptr,
                 "the routing's weights and ids must have no data, since the router gives them");
  MoeArguments routed = arguments;
  routed.routing.weights = {router.weights, DType::kFloat32, router.logits.rows, router.top_k,
                            router.top_k};
  routed.routing.ids = {router.ids, IdType::kInt32, router.top_k};
  MoeProblem problem = checked_problem(checks, routed);
  check_router_results(checks, context, problem);
  problem.router = router;
  check_and_dispatch(checks, context, problem, arguments.workspace);
}

void masked_moe(const Context& context, const MaskedMoeArguments& arguments) {
  const Checks checks("masked_moe", context);
  MoeProblem problem{.experts = arguments.experts,
                     .source = {.is_masked = true, .counts = arguments.counts},
                     .x = arguments.x,
                     .x_steps = arguments.x_steps,
                     .out = arguments.out,
                     .out_step = arguments.out_step};
  check_layer(checks, arguments.experts.count, problem);
  checks.memory("counts", arguments.counts, arguments.experts.count, sizeof(std::int32_t));
  const int64_t hint = arguments.expected_rows;
  checks.require(hint >= 0, "expected_rows must not be negative, got ", hint);
  problem.source.expected_rows = static_cast<int>(
      smaller<int64_t>(problem.source.tokens, hint > 0 ? hint : kTypicalMaskedRows));
  check_and_dispatch(checks, context, problem, arguments.workspace);
}

int64_t moe_workspace_bytes(int64_t hidden, int64_t width, int64_t rows) {
  return moe_workspace_bytes(hidden, width, rows, 0);
}

int64_t moe_workspace_bytes(int64_t hidden, int64_t width, int64_t rows, int64_t shared_width) {
  const Checks checks("moe_workspace_bytes", {});
  checks.dimensions("down", hidden, width);
  checks.dimensions("shared down", hidden, shared_width);
  checks.require(rows >= 0, "rows must not be negative, got ", rows);
  return workspace_bytes(hidden, width, rows, shared_width);
}

}  // namespace blockscale
