// Operators for the expert layer. Choices travel as their enumerators' numbers.
#include <string>

#include "operands.h"
#include "route.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

int64_t gate_up_rows(ActivationKind kind, int64_t width) {
  return is_gated(kind) ? 2 * width : width;
}

// One expert's weight, which may be the first of a stack.
SharedProjection make_single(const Call& call, const Operand& w, int64_t activations, int64_t rows,
                             int64_t columns) {
  const Activations format = to_choice("input format", activations, Activations::kNvfp4);
  return {weight_view(call, w, format == Activations::kFp8, rows, columns), format};
}

Projection make_projection(const Call& call, const Operand& w, int64_t activations,
                           const OptionalTensor& bias, int64_t count, int64_t rows,
                           int64_t columns) {
  const auto [weight, format] = make_single(call, w, activations, rows, columns);
  return {weight, steps_of(call, w, count), format,
          bias ? read_only(call.matrix("a bias", bias)) : MatrixView{}};
}

// What all operators make of the arguments that they share.
struct Layer {
  Experts experts;
  ExpertInput x;
  Steps x_steps;
  MutableMatrixView out;
  int64_t out_step;
  Workspace workspace;
  std::optional<SharedExpert> shared = std::nullopt;
};

struct Routed {
  static constexpr const char* kName = "moe";
  static constexpr int kAxis = -1;  // of the experts, in x and out

  static void run(const Call& call, const Layer& layer, const Tensor& weights, const Tensor& ids,
                  int64_t first_expert, const OptionalTensor& expert_map, double scale) {
    const MatrixView shares = read_only(call.matrix("weights", weights));
    const int64_t map_size = expert_map ? expert_map->numel() : 0;
    const Routing routing{.weights = shares,
                          .ids = call.ids("ids", ids, shares.rows, shares.columns),
                          .first_expert = first_expert,
                          .expert_map = call.numbers("expert_map", expert_map, map_size),
                          .map_size = map_size,
                          .scale = static_cast<float>(scale)};
    moe(call.context(),
        {layer.experts, layer.x, routing, layer.out, layer.workspace, layer.shared});
  }
};

struct FromLogits {
  static constexpr const char* kName = "routed_moe";
  static constexpr int kAxis = -1;

  template <class... Router>
  static void run(const Call& call, const Layer& layer, int64_t first_expert,
                  const Router&... router) {
    routed_moe(call.context(), route_arguments(call, router...),
               {layer.experts,
                layer.x,
                {.weights = {}, .ids = {}, .first_expert = first_expert},
                layer.out,
                layer.workspace,
                layer.shared});
  }
};

// An operator of its own, so that calls without a shared expert pass none of these arguments.
template <class Form>
struct WithShared {
  static constexpr const char* kName = Form::kName;
  static constexpr int kAxis = Form::kAxis;

  template <class... Routes>
  static void run(const Call& call, Layer layer, const Tensor& gate_up,
                  const OptionalTensor& gate_up_scales, const OptionalTensor& gate_up_global_scale,
                  int64_t gate_up_format, int64_t gate_up_activations, const Tensor& down,
                  const OptionalTensor& down_scales, const OptionalTensor& down_global_scale,
                  int64_t down_format, int64_t down_activations, int64_t width, bool is_halves,
                  const Routes&... routes) {
    const int64_t hidden = layer.out.columns;
    layer.shared = SharedExpert{
        make_single(
            call, {"shared gate_up", gate_up, gate_up_scales, gate_up_global_scale, gate_up_format},
            gate_up_activations, gate_up_rows(layer.experts.activation_kind, width), hidden),
        make_single(call, {"shared down", down, down_scales, down_global_scale, down_format},
                    down_activations, hidden, width),
        is_halves ? GateUpOrder::kHalves : GateUpOrder::kInterleaved};
    Form::run(call, layer, routes...);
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
              int64_t width, bool is_halves, int64_t activation, double limit, double alpha,
              double up_offset, Own... own) {
  constexpr int kAxis = Form::kAxis;
  const Call call(Form::kName, out);
  const MutableMatrixView result = call.matrix("out", {out, kAxis});
  const Operand input{"x", {x, kAxis}, {x_scales, kAxis}, {x_global_scale, kAxis}, x_format};
  const ExpertInput view =
      x_scales ? ExpertInput(fp8_view(call, input)) : read_only(call.matrix("x", input.data));
  const int64_t count = gate_up.size(0);
  const GateUpOrder order = is_halves ? GateUpOrder::kHalves : GateUpOrder::kInterleaved;
  const ActivationKind kind = to_choice("activation", activation, ActivationKind::kRelu2);
  const Experts experts{
      count,
      make_projection(
          call,
          {"gate_up", {gate_up, 0}, {gate_up_scales, 0}, {gate_up_global_scale, 0}, gate_up_format},
          gate_up_activations, gate_up_bias, count, gate_up_rows(kind, width), result.columns),
      make_projection(call,
                      {"down", {down, 0}, {down_scales, 0}, {down_global_scale, 0}, down_format},
                      down_activations, down_bias, count, result.columns, width),
      gate_up_scales ? order : GateUpOrder::kInterleaved,  // as packing leaves FP4
      order,
      {static_cast<float>(limit), static_cast<float>(alpha), static_cast<float>(up_offset)},
      kind};
  Workspace scratch;
  if (workspace)
    scratch = {call.contiguous("workspace", *workspace, ScalarType::Byte, workspace->numel()),
               workspace->numel()};
  Form::run(call,
            {experts, view, steps_of(call, input, count), result,
             call.step("out", {out, kAxis}, count), scratch},
            own...);
}

template <class Form, class... Own>
constexpr auto& kWithShared =
    layer_op<WithShared<Form>, const Tensor&, const OptionalTensor&, const OptionalTensor&, int64_t,
             int64_t, const Tensor&, const OptionalTensor&, const OptionalTensor&, int64_t, int64_t,
             int64_t, bool, Own...>;

// Registers a form's operator, and the one that also takes a shared expert.
template <class Form, class... Own, class Library>
void implement_both(Library& library) {
  constexpr auto& kPlain = layer_op<Form, Own...>;
  constexpr auto& kShared = kWithShared<Form, Own...>;
  library.impl(Form::kName, TORCH_BOX(&kPlain));
  library.impl((std::string(Form::kName) + "_with_shared").c_str(), TORCH_BOX(&kShared));
}

int64_t workspace_bytes_op(int64_t hidden, int64_t width, int64_t rows, int64_t shared_width) {
  return moe_workspace_bytes(hidden, width, rows, shared_width);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  const auto weight = [](const std::string& name) {
    return "Tensor " + name + ", Tensor? " + name + "_scales, Tensor? " + name +
           "_global_scale, int " + name + "_format, int " + name + "_activations, ";
  };
  const auto projection = [&](const std::string& name) {
    return weight(name) + "Tensor? " + name + "_bias, ";
  };
  library.def("moe_workspace_bytes(int hidden, int width, int rows, int shared_width=0) -> int");
  const std::string layer =
      "(Tensor(a!) out, Tensor(b!)? workspace, Tensor x, Tensor? x_scales,"
      " Tensor? x_global_scale, int x_format, " +
      projection("gate_up") + projection("down") +
      "int width, bool is_halves, int activation, float limit, float alpha, float up_offset, ";
  const std::string shared = weight("shared_gate_up") + weight("shared_down") +
                             "int shared_width, bool shared_is_halves, ";
  const auto define_both = [&](const std::string& name, const std::string& own) {
    library.def((name + layer + own + ") -> ()").c_str());
    library.def((name + "_with_shared" + layer + shared + own + ") -> ()").c_str());
  };
  define_both(Routed::kName,
              "Tensor weights, Tensor ids, SymInt first_expert, Tensor? expert_map, float scale");
  define_both(FromLogits::kName, std::string("SymInt first_expert, ") + kRouteSchema);
  library.def(("masked_moe" + layer + "Tensor counts, SymInt expected_rows) -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("moe_workspace_bytes", TORCH_BOX(&workspace_bytes_op));
  using Given = const Tensor&;
  using Optional = const OptionalTensor&;
  implement_both<Routed, Given, Given, int64_t, Optional, double>(library);
  implement_both<FromLogits, int64_t, Given, Given, Given, int64_t, int64_t, Optional, bool, double,
                 int64_t, int64_t, int64_t, Optional>(library);
  constexpr auto& kMaskedMoe = layer_op<Masked, const Tensor&, int64_t>;
  library.impl("masked_moe", TORCH_BOX(&kMaskedMoe));
}

}  // namespace blockscale::bindings
