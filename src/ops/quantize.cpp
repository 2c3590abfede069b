#include "blockscale/quantize.h"

#include "blockscale/rmsnorm.h"
#include "core/formats.h"
#include "core/quantize/rmsnorm.h"
#include "core/quantize/search.h"
#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale {
namespace {

template <class Problem>
void check_operands(const Checks& checks, const Problem& problem) {
  checks.view("x", problem.x);
  checks.has_shape("out", problem.out, problem.x.rows, problem.x.columns);
  checks.view("out", problem.out);
  checks.require(!overlaps(extent(problem.x), read_only(problem.out)), "out must not overlap x");
}

void check_problem(const Checks& checks, Format format, const QuantizeProblem& problem) {
  const MatrixView& x = problem.x;
  checks.shape("x", format, x.rows, x.columns);
  checks.has_format("out", problem.out.format, format);
  check_operands(checks, problem);
  checks.require(is_finite(problem.divisor) && problem.divisor > 0,
                 "divisor must be positive and finite, got ", problem.divisor);
  const auto& scales = problem.out.global_scale;
  if (!with_format(format, []<class F>(F) { return F::kHasGlobalScale; })) {
    checks.require(scales.data == nullptr, "out must have no global scale");
  } else if (problem.rule == QuantizerRule::kNvfp4Tensor) {
    checks.require(scales.data != nullptr && scales.stride == 0,
                   "out must have room for one global scale, with stride 0");
  } else if (problem.rule == QuantizerRule::kNvfp4Row) {
    checks.require(x.rows == 0 || (scales.data != nullptr && (x.rows == 1 || scales.stride > 0)),
                   "out must have room for a global scale a row");
  }
}

void check_problem(const Checks& checks, const Fp8Problem& problem) {
  check_operands(checks, problem);
  checks.require(
      problem.out.scale_type == ScaleType::kFloat32 && problem.out.global_scale.data == nullptr,
      "out must have float32 scales and no global scale");
  const float floor = problem.rule.amax_floor;
  checks.require(is_finite(floor) && floor >= 0, "amax_floor must be finite and not negative, got ",
                 floor);
}

// Views of one buffer may interleave without touching, as its left and right halves do.
bool are_apart_or_same(const MatrixView& a, const MatrixView& b) {
  if (!extent(a).overlaps(extent(b))) return true;
  if (a.dtype != b.dtype || (a.rows > 1 && a.row_stride != b.row_stride)) return false;
  const auto distance = static_cast<int64_t>(larger(extent(a).begin, extent(b).begin) -
                                             smaller(extent(a).begin, extent(b).begin));
  if (distance == 0 || a.rows == 1) return distance == 0;
  const int64_t shift = distance / element_bytes(a.dtype) % a.row_stride;
  return shift >= a.columns && shift + a.columns <= a.row_stride;
}

template <class Problem>
void check_norm(const Checks& checks, const Problem& problem, const RmsNorm& norm) {
  const MatrixView& x = problem.x;
  checks.require(is_finite(norm.eps) && norm.eps >= 0, "eps must be finite and not negative, got ",
                 norm.eps);
  if (norm.weight.data != nullptr) {
    checks.view("weight", norm.weight);
    checks.has_shape("weight", norm.weight, 1, x.columns);
  }
  if (norm.residual.data != nullptr) {
    checks.view("residual", norm.residual);
    checks.has_shape("residual", norm.residual, x.rows, x.columns);
    checks.require(are_apart_or_same(read_only(norm.residual), x),
                   "residual must be x itself, or not overlap it");
  }
  checks.require(is_aligned(norm.inv_rms, sizeof(float)), "inv_rms must be aligned, got address ",
                 norm.inv_rms);
  const Extent weight = extent(norm.weight);
  const Extent residual = extent(read_only(norm.residual));
  const Extent inv_rms = extent(norm.inv_rms, x.rows, sizeof(float));
  checks.require(!residual.overlaps(weight), "residual must not overlap weight");
  checks.require(
      !inv_rms.overlaps(extent(x)) && !inv_rms.overlaps(weight) && !inv_rms.overlaps(residual),
      "inv_rms must not overlap x, weight or residual");
  for (const Extent& other : {weight, residual, inv_rms}) {
    checks.require(!overlaps(other, read_only(problem.out)),
                   "out must not overlap weight, residual or inv_rms");
  }
}

void check_and_dispatch(const Checks& checks, const Context& context, Format format,
                        const QuantizeProblem& problem) {
  check_problem(checks, format, problem);
  if (problem.x.rows == 0 && problem.rule != QuantizerRule::kNvfp4Tensor) return;
  dispatch(context, problem);
}

}  // namespace

void quantize_fp8(const Context& context, const MatrixView& x, const MutableFp8View& out,
                  const Fp8Rule& rule) {
  const Fp8Problem problem{x, out, rule};
  check_problem(Checks("quantize_fp8", context), problem);
  if (x.rows > 0 && x.columns > 0) dispatch(context, problem);
}

void quantize_mxfp4(const Context& context, const MatrixView& x, const MutableQuantizedView& out,
                    ScaleRounding rounding) {
  check_and_dispatch(
      Checks("quantize_mxfp4", context), context, Format::kMxfp4,
      {x, out,
       rounding == ScaleRounding::kCeil ? QuantizerRule::kMxfp4Ceil : QuantizerRule::kMxfp4Floor});
}

void quantize_nvfp4(const Context& context, const MatrixView& x, const MutableQuantizedView& out,
                    GlobalScale global_scale, float divisor) {
  QuantizerRule rule = QuantizerRule::kNvfp4Given;
  if (global_scale == GlobalScale::kTensor) rule = QuantizerRule::kNvfp4Tensor;
  if (global_scale == GlobalScale::kRow) rule = QuantizerRule::kNvfp4Row;
  check_and_dispatch(Checks("quantize_nvfp4", context), context, Format::kNvfp4,
                     {x, out, rule, divisor});
}

void search_scales(const Context& context, const MatrixView& x,
                   const MutableQuantizedView& quantized, const MatrixView& importance) {
  const Checks checks("search_scales", context);
  checks.view("x", x);
  checks.has_shape("quantized", quantized, x.rows, x.columns);
  checks.view("quantized", quantized);
  if (importance.data != nullptr) {
    checks.view("importance", importance);
    checks.has_shape("importance", importance, 1, x.columns);
  }
  for (const MatrixView& input : {x, importance}) {
    checks.require(!overlaps(extent(input), read_only(quantized)),
                   "quantized must not overlap x or importance");
  }
  if (x.rows > 0 && x.columns > 0) dispatch(context, SearchProblem{x, quantized, importance});
}

void rmsnorm_quantize_nvfp4(const Context& context, const MatrixView& x, const RmsNorm& norm,
                            const MutableQuantizedView& out, float divisor) {
  const Checks checks("rmsnorm_quantize_nvfp4", context);
  const QuantizeProblem problem{x, out, QuantizerRule::kNvfp4Row, divisor};
  check_problem(checks, Format::kNvfp4, problem);
  check_norm(checks, problem, norm);
  if (x.rows > 0) dispatch(context, NormProblem<QuantizeProblem>{problem, norm});
}

void rmsnorm_quantize_fp8(const Context& context, const MatrixView& x, const RmsNorm& norm,
                          const MutableFp8View& out, const Fp8Rule& rule) {
  const Checks checks("rmsnorm_quantize_fp8", context);
  const Fp8Problem problem{x, out, rule};
  check_problem(checks, problem);
  checks.require(out.block_rows == 1 && out.block_columns == 128,
                 "out must have blocks of 1 x 128, got ", out.block_rows, " x ", out.block_columns);
  check_norm(checks, problem, norm);
  if (x.rows > 0) dispatch(context, NormProblem<Fp8Problem>{problem, norm});
}

}  // namespace blockscale
