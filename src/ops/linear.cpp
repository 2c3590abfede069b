#include "blockscale/linear.h"

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"

namespace blockscale {
namespace {

// A float x is copied if it has to be; everything else is read while `out` is written.
void check_overlaps(const Checks& checks, const Context& context,
                    const LinearArguments& arguments) {
  const Extent out = extent(read_only(arguments.out));
  const auto* packed = std::get_if<PackedView>(&arguments.weight);
  checks.require(packed != nullptr ? !out.overlaps(extent(*packed, context.device_type))
                                   : !overlaps(out, std::get<QuantizedView>(arguments.weight)),
                 "out must not overlap w");
  const auto* quantized = std::get_if<QuantizedView>(&arguments.x);
  checks.require(quantized == nullptr || !overlaps(out, *quantized),
                 "out must not overlap a quantized x");
  checks.require(!out.overlaps(extent(arguments.bias)), "out must not overlap bias");
  checks.require(!out.overlaps(extent({arguments.device_alpha, DType::kFloat32, 1, 1, 0})),
                 "out must not overlap alpha");
}

}  // namespace

void linear(const Context& context, const LinearArguments& arguments) {
  const Checks checks("linear", context);
  const Shape x = checks.operand("x", arguments.x);
  const Shape weight = checks.operand("w", arguments.weight);
  checks.require(x.columns == weight.columns, "x must have K = ", weight.columns,
                 " like w, got shape [", x.rows, ", ", x.columns, "]");
  checks.view("out", arguments.out);
  checks.has_shape("out", arguments.out, x.rows, weight.rows);
  if (arguments.bias.data != nullptr) {
    checks.view("bias", arguments.bias);
    checks.has_shape("bias", arguments.bias, 1, weight.rows);
  }
  checks.require(is_aligned(arguments.device_alpha, sizeof(float)),
                 "alpha must be aligned, got address ", arguments.device_alpha);
  // Kernels number their tiles in 32 bits. No device holds an output of this size.
  checks.require(x.rows * weight.rows < int64_t{1} << 39,
                 "out must have under 2^39 elements, got shape [", x.rows, ", ", weight.rows, "]");
  check_overlaps(checks, context, arguments);
  const Options options = get_options();
  if (x.rows == 0 || weight.rows == 0) return;

  const auto* floats = std::get_if<MatrixView>(&arguments.x);
  const LinearProblem problem{
      .tokens = x.rows,
      .rows = weight.rows,
      .columns = x.columns,
      .x = arguments.x,
      .weight = arguments.weight,
      .epilogue = {.out = arguments.out,
                   .bias = arguments.bias,
                   .weight_scales = {},
                   .token_scales = floats != nullptr
                                       ? RowScales{}
                                       : std::get<QuantizedView>(arguments.x).global_scale,
                   .alpha = arguments.alpha,
                   .device_alpha = arguments.device_alpha},
      .out_overlaps_x =
          floats != nullptr && extent(*floats).overlaps(extent(read_only(arguments.out)))};
  (on_gpu(context) ? gpu::linear : cpu::linear)(context, options, problem);
}

}  // namespace blockscale
