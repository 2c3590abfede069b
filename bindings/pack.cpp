// Operators for packing FP4 weights.
#include "tensors.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

int64_t packed_bytes_op(bool on_gpu, int64_t format, int64_t rows, int64_t columns) {
  return packed_bytes(on_gpu ? DeviceType::kCuda : DeviceType::kCpu, to_format(format), rows,
                      columns);
}

void check_packable_op(const Tensor& codes, const Tensor& scales,
                       const OptionalTensor& global_scale, int64_t format, bool for_fp8) {
  const Call call("pack", codes);
  check_packable(call.context(),
                 read_only(call.quantized("w", to_format(format), codes, scales, global_scale)),
                 for_fp8 ? InputFormat::kFp8 : InputFormat::kBf16);
}

void pack_op(const Tensor& out, const Tensor& codes, const Tensor& scales,
             const OptionalTensor& global_scale, int64_t format, bool for_fp8) {
  const Call call("pack", out);
  const QuantizedView weight =
      read_only(call.quantized("w", to_format(format), codes, scales, global_scale));
  pack(call.context(), weight,
       call.packed("out", weight.format, for_fp8, out, weight.rows, weight.columns));
}

void unpack_op(const Tensor& codes, const Tensor& scales, const Tensor& global_scale,
               const Tensor& bytes, int64_t format, bool for_fp8) {
  const Call call("unpack", bytes);
  const MutableQuantizedView out =
      call.quantized("out", to_format(format), codes, scales, global_scale);
  unpack(call.context(),
         read_only(call.packed("w", out.format, for_fp8, bytes, out.rows, out.columns)), out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def("packed_bytes(bool on_gpu, int format, int rows, int columns) -> int");
  library.def(
      "check_packable(Tensor codes, Tensor scales, Tensor? global_scale, int format,"
      " bool for_fp8) -> ()");
  library.def(
      "pack(Tensor(a!) out, Tensor codes, Tensor scales, Tensor? global_scale, int format,"
      " bool for_fp8) -> ()");
  library.def(
      "unpack(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!) global_scale, Tensor bytes,"
      " int format, bool for_fp8) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("packed_bytes", TORCH_BOX(&packed_bytes_op));
  library.impl("check_packable", TORCH_BOX(&check_packable_op));
  library.impl("pack", TORCH_BOX(&pack_op));
  library.impl("unpack", TORCH_BOX(&unpack_op));
}

}  // namespace blockscale::bindings
