// Operators for matrix products.
#include <array>
#include <string>
#include <vector>

#include "operands.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

InputView input_view(const Call& call, const Operand& x) {
  return x.scales ? quantized_view<InputView>(call, x) : read_only(call.matrix("x", x.data));
}

Product make_product(const Call& call, const InputView& x, Entry out, const Operand& w,
                     bool fp8_input) {
  const MutableMatrixView matrix = call.matrix("out", out);
  const int64_t columns = std::visit([](const auto& view) { return view.columns; }, x);
  return {weight_view(call, w, fp8_input, matrix.columns, columns), matrix,
          fp8_input ? InputFormat::kFp8 : InputFormat::kBf16};
}

InputNorm make_norm(const Call& call, const OptionalTensor& weight, double eps) {
  return {read_only(call.row("norm_weight", weight)), static_cast<float>(eps)};
}

// Fills the fields that LinearArguments and GroupedArguments share.
template <class Arguments>
void set_operands(const Call& call, Entry out, const Operand& x, const Operand& w, bool fp8_input,
                  Arguments& arguments) {
  arguments.x = input_view(call, x);
  const Product product = make_product(call, arguments.x, out, w, fp8_input);
  arguments.weight = product.weight;
  arguments.out = product.out;
  arguments.input_format = product.input_format;
}

void linear_op(const Tensor& out, const Tensor& x, const OptionalTensor& x_scales,
               const OptionalTensor& x_global_scale, int64_t x_format, const Tensor& w,
               const OptionalTensor& w_scales, const OptionalTensor& w_global_scale,
               int64_t w_format, bool fp8_input, const OptionalTensor& bias, double alpha,
               const OptionalTensor& device_alpha, const OptionalTensor& norm_weight,
               double norm_eps, bool constant_weights) {
  const Call call("linear", out, constant_weights);
  LinearArguments arguments;
  set_operands(call, out, {"x", x, x_scales, x_global_scale, x_format},
               {"w", w, w_scales, w_global_scale, w_format}, fp8_input, arguments);
  arguments.bias = read_only(call.row("bias", bias));
  arguments.alpha = static_cast<float>(alpha);
  arguments.device_alpha = call.row_scales("alpha", device_alpha, 1).data;
  arguments.norm = make_norm(call, norm_weight, norm_eps);
  linear(call.context(), arguments);
}

// For each result, `ws` holds a weight's three tensors, and `w_layouts` 2 (its format) +
// `fp8_input`. The FP8 weights with `fp8_input` take x from its codes, if those are given.
void multi_linear_op(const std::vector<Tensor>& outs, const Tensor& x,
                     const OptionalTensor& x_scales, const OptionalTensor& x_global_scale,
                     int64_t x_format, const std::vector<OptionalTensor>& ws,
                     const std::vector<int64_t>& w_layouts, const OptionalTensor& norm_weight,
                     double norm_eps, bool constant_weights, const OptionalTensor& codes,
                     const OptionalTensor& code_scales, const OptionalTensor& code_global_scale,
                     int64_t code_format) {
  const Call call("multi_linear", x, constant_weights);
  const InputView input = input_view(call, {"x", x, x_scales, x_global_scale, x_format});
  std::vector<Product> products;
  products.reserve(outs.size());
  for (std::size_t i = 0; i < outs.size(); ++i) {
    const Operand w{"w", ws.at(3 * i), ws.at(3 * i + 1), ws.at(3 * i + 2), w_layouts.at(i) / 2};
    call.require(static_cast<bool>(w.data), "out", "have a weight", outs[i]);
    Product& product =
        products.emplace_back(make_product(call, input, outs[i], w, w_layouts[i] % 2 != 0));
    if (codes && w_layouts[i] % 2 != 0 && std::holds_alternative<Fp8View>(product.weight))
      product.fp8_x = fp8_view(call, {"fp8", codes, code_scales, code_global_scale, code_format});
  }
  multi_linear(call.context(), input, products, make_norm(call, norm_weight, norm_eps));
}

// The commonest calls, which also make their result. PyTorch takes 0.3 us for each argument that it
// is given, so `layout` holds three: it is 16 N + 2 (the weight's format) + `fp8_input`.
Tensor plain_linear_op(const Tensor& x, const Tensor& w, int64_t layout,
                       const OptionalTensor& w_scales, const OptionalTensor& w_global_scale,
                       const OptionalTensor& x_scales, const OptionalTensor& bias) {
  constexpr int64_t kFp8ByRows = kFormatCount;
  static_assert(kFormatCount + kFp8Blocks.size() <= 8, "a layout has three bits for the format");
  const Call call("linear", x);
  call.require(x.is_cuda() || x.is_cpu(), "x", "be on a CPU or a GPU", x);
  call.require(layout >= 0, "w", "have a layout that is not negative", w);
  const Entry matrix = call.flattened("x", x);
  const auto sizes = x.sizes();
  std::vector<int64_t> shape(sizes.begin(), sizes.end());
  shape.back() = layout / 16;
  Tensor out = call.allocate(shape, x_scales ? ScalarType::BFloat16 : x.scalar_type());
  LinearArguments arguments;
  set_operands(call, call.flattened("out", out), {"x", matrix, x_scales, {}, kFp8ByRows},
               {"w", w, w_scales, w_global_scale, layout % 16 / 2}, layout % 2 != 0, arguments);
  arguments.bias = read_only(call.row("bias", bias));
  linear(call.context(), arguments);
  return out;
}

enum class Grouping : std::uint8_t { kBatched, kMasked, kGrouped, kIndexed, kPadded };

struct ProductFacts {
  const char* name;
  int axis;  // of the groups, in x and out
};
constexpr std::array<ProductFacts, 5> kProducts = {{{"batched_linear", 1},
                                                    {"masked_linear", 0},
                                                    {"grouped_linear", -1},
                                                    {"indexed_linear", -1},
                                                    {"padded_linear", -1}}};
constexpr std::array kZeros = {Zeros::kNone, Zeros::kTails, Zeros::kAll};

void grouped_linear_op(const Tensor& out, const Tensor& x, const OptionalTensor& x_scales,
                       const OptionalTensor& x_global_scale, int64_t x_format, const Tensor& w,
                       const OptionalTensor& w_scales, const OptionalTensor& w_global_scale,
                       int64_t w_format, bool fp8_input, int64_t product,
                       const OptionalTensor& index, int64_t expected_rows, int64_t zeros) {
  const auto [name, axis] = kProducts.at(product);
  const Call call(name, out);
  const Operand input{"x", {x, axis}, {x_scales, axis}, {x_global_scale, axis}, x_format};
  const Operand weight{"w", {w, 0}, {w_scales, 0}, {w_global_scale, 0}, w_format};
  GroupedArguments arguments;
  set_operands(call, {out, axis}, input, weight, fp8_input, arguments);
  arguments.groups = w.size(0);
  arguments.x_steps = steps_of(call, input, arguments.groups);
  arguments.weight_steps = steps_of(call, weight, arguments.groups);
  arguments.out_step = call.step("out", {out, axis}, arguments.groups);
  const auto numbers = [&](const char* what, int64_t count) {
    return call.numbers(what, index, count);
  };
  const Context& context = call.context();
  switch (static_cast<Grouping>(product)) {
    case Grouping::kBatched:
      return batched_linear(context, arguments);
    case Grouping::kMasked:
      return masked_linear(context, arguments, numbers("counts", arguments.groups), expected_rows);
    case Grouping::kGrouped:
      return grouped_linear(context, arguments, numbers("offsets", arguments.groups + 1));
    case Grouping::kIndexed:
      return indexed_linear(context, arguments, numbers("row_experts", arguments.out.rows),
                            kZeros.at(zeros));
    case Grouping::kPadded:
      return padded_linear(context, arguments, numbers("ends", arguments.groups), kZeros.at(zeros));
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  const std::string operands =
      "(Tensor(a!) out, Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, Tensor w,"
      " Tensor? w_scales, Tensor? w_global_scale, int w_format, bool fp8_input, ";
  const std::string extras =
      ", Tensor? norm_weight=None, float norm_eps=1e-06, bool constant_weights=False";
  library.def(
      ("linear" + operands + "Tensor? bias, float alpha, Tensor? device_alpha" + extras + ") -> ()")
          .c_str());
  library.def(("multi_linear(Tensor(a!)[] outs, Tensor x, Tensor? x_scales, Tensor? x_global_scale,"
               " int x_format, Tensor?[] ws, int[] w_layouts" +
               extras +
               ", Tensor? codes=None, Tensor? code_scales=None, Tensor? code_global_scale=None, "
               "int code_format=0) -> ()")
                  .c_str());
  library.def(
      "plain_linear(Tensor x, Tensor w, int layout, Tensor? w_scales=None,"
      " Tensor? w_global_scale=None, Tensor? x_scales=None, Tensor? bias=None) -> Tensor");
  library.def(("grouped_linear" + operands +
               "int product, Tensor? index, SymInt expected_rows, int zeros=0) -> ()")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("linear", TORCH_BOX(&linear_op));
  library.impl("multi_linear", TORCH_BOX(&multi_linear_op));
  library.impl("plain_linear", TORCH_BOX(&plain_linear_op));
  library.impl("grouped_linear", TORCH_BOX(&grouped_linear_op));
}

}  // namespace blockscale::bindings
