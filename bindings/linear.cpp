// Operators for matrix products.
#include <array>
#include <string>
#include <vector>

#include "operands.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

// Fills the fields that LinearArguments and GroupedArguments share.
template <class Arguments>
void set_operands(const Call& call, Entry out, const Operand& x, const Operand& w, bool fp8_input,
                  Arguments& arguments) {
  arguments.out = call.matrix("out", out);
  arguments.x = x.scales ? quantized_view<InputView>(call, x) : read_only(call.matrix("x", x.data));
  const int64_t columns = std::visit([](const auto& view) { return view.columns; }, arguments.x);
  arguments.weight = weight_view(call, w, fp8_input, arguments.out.columns, columns);
  arguments.input_format = fp8_input ? InputFormat::kFp8 : InputFormat::kBf16;
}

void linear_op(const Tensor& out, const Tensor& x, const OptionalTensor& x_scales,
               const OptionalTensor& x_global_scale, int64_t x_format, const Tensor& w,
               const OptionalTensor& w_scales, const OptionalTensor& w_global_scale,
               int64_t w_format, bool fp8_input, const OptionalTensor& bias, double alpha,
               const OptionalTensor& device_alpha) {
  const Call call("linear", out);
  LinearArguments arguments;
  set_operands(call, out, {"x", x, x_scales, x_global_scale, x_format},
               {"w", w, w_scales, w_global_scale, w_format}, fp8_input, arguments);
  arguments.bias = read_only(call.row("bias", bias));
  arguments.alpha = static_cast<float>(alpha);
  arguments.device_alpha = call.row_scales("alpha", device_alpha, 1).data;
  linear(call.context(), arguments);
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

enum class Product : std::uint8_t { kBatched, kMasked, kGrouped, kIndexed };

struct ProductFacts {
  const char* name;
  int axis;  // of the groups, in x and out
};
constexpr std::array<ProductFacts, 4> kProducts = {
    {{"batched_linear", 1}, {"masked_linear", 0}, {"grouped_linear", -1}, {"indexed_linear", -1}}};

void grouped_linear_op(const Tensor& out, const Tensor& x, const OptionalTensor& x_scales,
                       const OptionalTensor& x_global_scale, int64_t x_format, const Tensor& w,
                       const OptionalTensor& w_scales, const OptionalTensor& w_global_scale,
                       int64_t w_format, bool fp8_input, int64_t product,
                       const OptionalTensor& index, int64_t expected_rows) {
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
  switch (static_cast<Product>(product)) {
    case Product::kBatched:
      return batched_linear(context, arguments);
    case Product::kMasked:
      return masked_linear(context, arguments, numbers("counts", arguments.groups), expected_rows);
    case Product::kGrouped:
      return grouped_linear(context, arguments, numbers("offsets", arguments.groups + 1));
    case Product::kIndexed:
      return indexed_linear(context, arguments, numbers("row_experts", arguments.out.rows));
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  const std::string operands =
      "(Tensor(a!) out, Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, Tensor w,"
      " Tensor? w_scales, Tensor? w_global_scale, int w_format, bool fp8_input, ";
  library.def(
      ("linear" + operands + "Tensor? bias, float alpha, Tensor? device_alpha) -> ()").c_str());
  library.def(
      "plain_linear(Tensor x, Tensor w, int layout, Tensor? w_scales=None,"
      " Tensor? w_global_scale=None, Tensor? x_scales=None, Tensor? bias=None) -> Tensor");
  library.def(
      ("grouped_linear" + operands + "int product, Tensor? index, SymInt expected_rows) -> ()")
          .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("linear", TORCH_BOX(&linear_op));
  library.impl("plain_linear", TORCH_BOX(&plain_linear_op));
  library.impl("grouped_linear", TORCH_BOX(&grouped_linear_op));
}

}  // namespace blockscale::bindings
