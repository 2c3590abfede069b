#include "blockscale/quantize.h"

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"

namespace blockscale {
namespace {

void run(const Checks& checks, const Context& context, Format format,
         const QuantizeProblem& problem) {
  const MatrixView& x = problem.x;
  checks.view("x", x);
  checks.shape("x", format, x.rows, x.columns);
  checks.has_format("out", problem.out.format, format);
  checks.has_shape("out", problem.out, x.rows, x.columns);
  checks.view("out", problem.out);
  checks.require(!overlaps(extent(x), read_only(problem.out)), "out must not overlap x");
  if (x.rows == 0 && problem.rule != QuantizerRule::kNvfp4Tensor) return;
  (context.device_type == DeviceType::kCuda ? gpu::quantize : cpu::quantize)(context, problem);
}

}  // namespace

void quantize_mxfp4(const Context& context, const MatrixView& x, const MutableQuantizedView& out,
                    ScaleRounding rounding) {
  const Checks checks("quantize_mxfp4", context);
  checks.require(out.global_scale.data == nullptr, "out must have no global scale");
  run(checks, context, Format::kMxfp4,
      {x, out,
       rounding == ScaleRounding::kCeil ? QuantizerRule::kMxfp4Ceil : QuantizerRule::kMxfp4Floor});
}

void quantize_nvfp4(const Context& context, const MatrixView& x, const MutableQuantizedView& out,
                    GlobalScale global_scale, float divisor) {
  const Checks checks("quantize_nvfp4", context);
  checks.require(is_finite(divisor) && divisor > 0, "divisor must be positive and finite, got ",
                 divisor);
  const auto& scales = out.global_scale;
  QuantizerRule rule = QuantizerRule::kNvfp4Given;
  if (global_scale == GlobalScale::kTensor) {
    checks.require(scales.data != nullptr && scales.stride == 0,
                   "out must have room for one global scale, with stride 0");
    rule = QuantizerRule::kNvfp4Tensor;
  } else if (global_scale == GlobalScale::kRow) {
    checks.require(x.rows == 0 || (scales.data != nullptr && (x.rows == 1 || scales.stride > 0)),
                   "out must have room for a global scale a row");
    rule = QuantizerRule::kNvfp4Row;
  }
  run(checks, context, Format::kNvfp4, {x, out, rule, divisor});
}

}  // namespace blockscale
