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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def("quantize_mxfp4(Tensor(a!) codes, Tensor(b!) scales, Tensor x, bool round_up) -> ()");
  library.def(
      "quantize_nvfp4(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? computed, Tensor x,"
      " Tensor? given, bool per_row, float divisor) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("quantize_mxfp4", TORCH_BOX(&quantize_mxfp4_op));
  library.impl("quantize_nvfp4", TORCH_BOX(&quantize_nvfp4_op));
}

}  // namespace blockscale::bindings
