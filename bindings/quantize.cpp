// Operators for the quantizers.
#include "tensors.h"

namespace blockscale::bindings {
namespace {

void quantize_mxfp4_op(const Tensor& codes, const Tensor& scales, const Tensor& x, bool round_up) {
  const Call call("quantize_mxfp4", x);
  quantize_mxfp4(call.context(), read_only(call.matrix("x", x)),
                 call.quantized("out", Format::kMxfp4, codes, scales, {}),
                 round_up ? ScaleRounding::kCeil : ScaleRounding::kFloor);
}

// The global scale is written to `computed`, or else read from `given`.
void quantize_nvfp4_op(const Tensor& codes, const Tensor& scales, const OptionalTensor& computed,
                       const Tensor& x, const OptionalTensor& given, bool per_row, double divisor) {
  const Call call("quantize_nvfp4", x);
  GlobalScale source = GlobalScale::kGiven;
  if (computed) source = per_row ? GlobalScale::kRow : GlobalScale::kTensor;
  quantize_nvfp4(call.context(), read_only(call.matrix("x", x)),
                 call.quantized("out", Format::kNvfp4, codes, scales, computed ? computed : given),
                 source, static_cast<float>(divisor));
}

void search_scales_op(const Tensor& codes, const Tensor& scales, const OptionalTensor& global_scale,
                      const Tensor& x, std::int64_t format, const OptionalTensor& importance) {
  const Call call("search_scales", x);
  search_scales(call.context(), read_only(call.matrix("x", x)),
                call.quantized("quantized", to_format(format), codes, scales, global_scale),
                read_only(call.row("importance", importance)));
}

void quantize_fp8_op(const Tensor& codes, const Tensor& scales, const Tensor& x,
                     std::int64_t block_rows, std::int64_t block_columns, std::int64_t matrices,
                     bool pow2_scales, double amax_floor) {
  const Call call("quantize_fp8", x);
  quantize_fp8(call.context(), read_only(call.matrix("x", x)),
               call.fp8("out", codes, scales, {block_rows, block_columns, matrices}),
               {pow2_scales, static_cast<float>(amax_floor)});
}

RmsNorm make_norm(const Call& call, const Tensor& inv_rms, const OptionalTensor& residual,
                  const MatrixView& x, const OptionalTensor& weight, double eps) {
  return {read_only(call.row("weight", weight)), static_cast<float>(eps),
          residual ? call.matrix("residual", *residual) : MutableMatrixView{},
          static_cast<float*>(call.contiguous("inv_rms", inv_rms, ScalarType::Float, x.rows))};
}

void rmsnorm_quantize_nvfp4_op(const Tensor& codes, const Tensor& scales,
                               const Tensor& global_scale, const Tensor& inv_rms,
                               const OptionalTensor& residual, const Tensor& x,
                               const OptionalTensor& weight, double eps, double divisor) {
  const Call call("rmsnorm_quantize_nvfp4", x);
  const MatrixView input = read_only(call.matrix("x", x));
  rmsnorm_quantize_nvfp4(call.context(), input,
                         make_norm(call, inv_rms, residual, input, weight, eps),
                         call.quantized("out", Format::kNvfp4, codes, scales, global_scale),
                         static_cast<float>(divisor));
}

void rmsnorm_quantize_fp8_op(const Tensor& codes, const Tensor& scales, const Tensor& inv_rms,
                             const OptionalTensor& residual, const Tensor& x,
                             const OptionalTensor& weight, double eps, bool pow2_scales,
                             double amax_floor) {
  const Call call("rmsnorm_quantize_fp8", x);
  const MatrixView input = read_only(call.matrix("x", x));
  rmsnorm_quantize_fp8(
      call.context(), input, make_norm(call, inv_rms, residual, input, weight, eps),
      call.fp8("out", codes, scales, {1, 128, 1}), {pow2_scales, static_cast<float>(amax_floor)});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def("quantize_mxfp4(Tensor(a!) codes, Tensor(b!) scales, Tensor x, bool round_up) -> ()");
  library.def(
      "quantize_nvfp4(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? computed, Tensor x,"
      " Tensor? given, bool per_row, float divisor) -> ()");
  library.def(
      "search_scales(Tensor(a!) codes, Tensor(b!) scales, Tensor? global_scale, Tensor x,"
      " int format, Tensor? importance) -> ()");
  library.def(
      "quantize_fp8(Tensor(a!) codes, Tensor(b!) scales, Tensor x, int block_rows,"
      " int block_columns, SymInt matrices, bool pow2_scales, float amax_floor) -> ()");
  library.def(
      "rmsnorm_quantize_nvfp4(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!) global_scale,"
      " Tensor(d!) inv_rms, Tensor(e!)? residual, Tensor x, Tensor? weight, float eps,"
      " float divisor) -> ()");
  library.def(
      "rmsnorm_quantize_fp8(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!) inv_rms,"
      " Tensor(d!)? residual, Tensor x, Tensor? weight, float eps, bool pow2_scales,"
      " float amax_floor) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("quantize_mxfp4", TORCH_BOX(&quantize_mxfp4_op));
  library.impl("quantize_nvfp4", TORCH_BOX(&quantize_nvfp4_op));
  library.impl("search_scales", TORCH_BOX(&search_scales_op));
  library.impl("quantize_fp8", TORCH_BOX(&quantize_fp8_op));
  library.impl("rmsnorm_quantize_nvfp4", TORCH_BOX(&rmsnorm_quantize_nvfp4_op));
  library.impl("rmsnorm_quantize_fp8", TORCH_BOX(&rmsnorm_quantize_fp8_op));
}

}  // namespace blockscale::bindings
