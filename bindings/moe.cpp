// Operators for routing and the expert layer. Choices travel as their enumerators' numbers.
#include <stdexcept>
#include <string>

#include "operands.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

void route_op(const Tensor& weights, const Tensor& ids, const Tensor& logits, int64_t top_k,
              int64_t score, const OptionalTensor& bias, bool normalize, double scale,
              int64_t groups, int64_t kept_groups, const OptionalTensor& given_ids) {
  const Call call("route", logits);
  const MatrixView matrix = read_only(call.matrix("logits", logits));
  const int64_t count = matrix.rows * top_k;
  route(call.context(),
        {.logits = matrix,
         .top_k = top_k,
         .score = to_choice("score", score, Score::kSoftmax),
         .weights =
             static_cast<float*>(call.contiguous("weights", weights, ScalarType::Float, count)),
         .ids = static_cast<std::int32_t*>(call.contiguous("ids", ids, ScalarType::Int, count)),
         .bias = read_only(call.row("bias", bias)),
         .normalize = normalize,
         .scale = static_cast<float>(scale),
         .kept_groups = kept_groups,
         .groups = groups,
         .given_ids = call.ids("ids", given_ids, matrix.rows, top_k)});
}

Projection make_projection(const Call& call, const Operand& w, int64_t activations,
                           const OptionalTensor& bias, int64_t count, int64_t rows,
                           int64_t columns) {
  const Activations format = to_choice("input format", activations, Activations::kNvfp4);
  return {weight_view(call, w, format == Activations::kFp8, rows, columns),
          steps_of(call, w, count), format,
          bias ? read_only(call.matrix("a bias", bias)) : MatrixView{}};
}

// With `counts`, the layer is masked.
void moe_op(const Tensor& out, const OptionalTensor& workspace, const Tensor& x,
            const OptionalTensor& x_scales, const OptionalTensor& x_global_scale, int64_t x_format,
            const Tensor& gate_up, const OptionalTensor& gate_up_scales,
            const OptionalTensor& gate_up_global_scale, int64_t gate_up_format,
            int64_t gate_up_activations, const OptionalTensor& gate_up_bias, const Tensor& down,
            const OptionalTensor& down_scales, const OptionalTensor& down_global_scale,
            int64_t down_format, int64_t down_activations, const OptionalTensor& down_bias,
            int64_t width, bool is_halves, double limit, double alpha, double up_offset,
            const OptionalTensor& counts, int64_t expected_rows, const OptionalTensor& weights,
            const OptionalTensor& ids, int64_t first_expert, const OptionalTensor& expert_map,
            double scale) {
  const Call call(counts ? "masked_moe" : "moe", out);
  const int axis = counts ? 0 : -1;
  const MutableMatrixView result = call.matrix("out", {out, axis});
  const Operand input{"x", {x, axis}, {x_scales, axis}, {x_global_scale, axis}, x_format};
  const ExpertInput view =
      x_scales ? ExpertInput(fp8_view(call, input)) : read_only(call.matrix("x", input.data));
  const int64_t count = gate_up.size(0);
  const GateUpOrder order = is_halves ? GateUpOrder::kHalves : GateUpOrder::kInterleaved;
  const Experts experts{
      count,
      make_projection(
          call,
          {"gate_up", {gate_up, 0}, {gate_up_scales, 0}, {gate_up_global_scale, 0}, gate_up_format},
          gate_up_activations, gate_up_bias, count, 2 * width, result.columns),
      make_projection(call,
                      {"down", {down, 0}, {down_scales, 0}, {down_global_scale, 0}, down_format},
                      down_activations, down_bias, count, result.columns, width),
      gate_up_scales ? order : GateUpOrder::kInterleaved,  // as packing leaves FP4
      order,
      {static_cast<float>(limit), static_cast<float>(alpha), static_cast<float>(up_offset)}};
  Workspace scratch;
  if (workspace)
    scratch = {call.contiguous("workspace", *workspace, ScalarType::Byte, workspace->numel()),
               workspace->numel()};
  if (counts) {
    masked_moe(call.context(),
               {experts, view, steps_of(call, input, count), call.numbers("counts", *counts, count),
                result, call.step("out", {out, 0}, count), expected_rows, scratch});
    return;
  }
  if (!weights || !ids) throw std::invalid_argument("moe: weights and ids must be given");
  Routing routing{.weights = read_only(call.matrix("weights", weights)),
                  .ids = {},
                  .first_expert = first_expert,
                  .scale = static_cast<float>(scale)};
  routing.ids = call.ids("ids", ids, routing.weights.rows, routing.weights.columns);
  if (expert_map) {
    routing.map_size = expert_map->numel();
    routing.expert_map = call.numbers("expert_map", *expert_map, routing.map_size);
  }
  moe(call.context(), {experts, view, routing, result, scratch});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  const auto projection = [](const std::string& name) {
    return "Tensor " + name + ", Tensor? " + name + "_scales, Tensor? " + name +
           "_global_scale, int " + name + "_format, int " + name + "_activations, Tensor? " + name +
           "_bias, ";
  };
  library.def("moe_workspace_bytes(int hidden, int width, int rows) -> int");
  library.def(
      "route(Tensor(a!) weights, Tensor(b!) ids, Tensor logits, int top_k, int score, Tensor? bias,"
      " bool normalize, float scale, int groups, int kept_groups, Tensor? given_ids) -> ()");
  library.def(
      ("moe(Tensor(a!) out, Tensor(b!)? workspace, Tensor x, Tensor? x_scales,"
       " Tensor? x_global_scale, int x_format, " +
       projection("gate_up") + projection("down") +
       "int width, bool is_halves, float limit, float alpha, float up_offset, Tensor? counts,"
       " int expected_rows, Tensor? weights, Tensor? ids, int first_expert,"
       " Tensor? expert_map, float scale) -> ()")
          .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("moe_workspace_bytes", TORCH_BOX(&moe_workspace_bytes));
  library.impl("route", TORCH_BOX(&route_op));
  library.impl("moe", TORCH_BOX(&moe_op));
}

}  // namespace blockscale::bindings
