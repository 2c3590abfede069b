// Operators for the expert layer. Choices travel as their enumerators' numbers.
#include <string>

#include "operands.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

Projection make_projection(const Call& call, const Operand& w, int64_t activations,
                           const OptionalTensor& bias, int64_t count, int64_t rows,
                           int64_t columns) {
  const Activations format = to_choice("input format", activations, Activations::kNvfp4);
  return {weight_view(call, w, format == Activations::kFp8, rows, columns),
          steps_of(call, w, count), format,
          bias ? read_only(call.matrix("a bias", bias)) : MatrixView{}};
}

// What both operators make of the arguments that they share.
struct Layer {
  Experts experts;
  ExpertInput x;
  Steps x_steps;
  MutableMatrixView out;
  int64_t out_step;
  Workspace workspace;
};

struct Routed {
  static constexpr const char* kName = "moe";
  static constexpr int kAxis = -1;  // of the experts, in x and out

  static void run(const Call& call, const Layer& layer, const Tensor& weights, const Tensor& ids,
                  int64_t first_expert, const OptionalTensor& expert_map, double scale) {
    const MatrixView matrix = read_only(call.matrix("weights", weights));
    const int64_t map_size = expert_map ? expert_map->numel() : 0;
    const Routing routing{.weights = matrix,
                          .ids = call.ids("ids", ids, matrix.rows, matrix.columns),
                          .first_expert = first_expert,
                          .expert_map = call.numbers("expert_map", expert_map, map_size),
                          .map_size = map_size,
                          .scale = static_cast<float>(scale)};
    moe(call.context(), {layer.experts, layer.x, routing, layer.out, layer.workspace});
  }
};

struct Masked {
  static constexpr const char* kName = "masked_moe";
  static constexpr int kAxis = 0;

  static void run(const Call& call, const Layer& layer, const Tensor& counts,
                  int64_t expected_rows) {
    masked_moe(call.context(), {layer.experts, layer.x, layer.x_steps,
                                call.numbers("counts", counts, layer.experts.count), layer.out,
                                layer.out_step, expected_rows, layer.workspace});
  }
};

// The stable ABI has no structs, so the shared arguments are spelled out. A form's own come last.
template <class Form, class... Own>
void layer_op(const Tensor& out, const OptionalTensor& workspace, const Tensor& x,
              const OptionalTensor& x_scales, const OptionalTensor& x_global_scale,
              int64_t x_format, const Tensor& gate_up, const OptionalTensor& gate_up_scales,
              const OptionalTensor& gate_up_global_scale, int64_t gate_up_format,
              int64_t gate_up_activations, const OptionalTensor& gate_up_bias, const Tensor& down,
              const OptionalTensor& down_scales, const OptionalTensor& down_global_scale,
              int64_t down_format, int64_t down_activations, const OptionalTensor& down_bias,
              int64_t width, bool is_halves, double limit, double alpha, double up_offset,
              Own... own) {
  constexpr int kAxis = Form::kAxis;
  const Call call(Form::kName, out);
  const MutableMatrixView result = call.matrix("out", {out, kAxis});
  const Operand input{"x", {x, kAxis}, {x_scales, kAxis}, {x_global_scale, kAxis}, x_format};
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
  Form::run(call,
            {experts, view, steps_of(call, input, count), result,
             call.step("out", {out, kAxis}, count), scratch},
            own...);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  const auto projection = [](const std::string& name) {
    return "Tensor " + name + ", Tensor? " + name + "_scales, Tensor? " + name +
           "_global_scale, int " + name + "_format, int " + name + "_activations, Tensor? " + name +
           "_bias, ";
  };
  library.def("moe_workspace_bytes(int hidden, int width, int rows) -> int");
  const std::string layer =
      "(Tensor(a!) out, Tensor(b!)? workspace, Tensor x, Tensor? x_scales,"
      " Tensor? x_global_scale, int x_format, " +
      projection("gate_up") + projection("down") +
      "int width, bool is_halves, float limit, float alpha, float up_offset, ";
  library.def(
      ("moe" + layer +
       "Tensor weights, Tensor ids, SymInt first_expert, Tensor? expert_map, float scale) -> ()")
          .c_str());
  library.def(("masked_moe" + layer + "Tensor counts, SymInt expected_rows) -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("moe_workspace_bytes", TORCH_BOX(&moe_workspace_bytes));
  constexpr auto& kMoe =
      layer_op<Routed, const Tensor&, const Tensor&, int64_t, const OptionalTensor&, double>;
  constexpr auto& kMaskedMoe = layer_op<Masked, const Tensor&, int64_t>;
  library.impl("moe", TORCH_BOX(&kMoe));
  library.impl("masked_moe", TORCH_BOX(&kMaskedMoe));
}

}  // namespace blockscale::bindings
