// Operators for packing and matrix products. An operand without scales is a float or packed one.
#include "tensors.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

int64_t packed_bytes_op(bool on_gpu, int64_t format, int64_t rows, int64_t columns) {
  return packed_bytes(on_gpu ? DeviceType::kCuda : DeviceType::kCpu, to_format(format), rows,
                      columns);
}

void check_packable_op(const Tensor& codes, const Tensor& scales,
                       const OptionalTensor& global_scale, int64_t format) {
  const Call call("pack", codes);
  check_packable(call.context(),
                 read_only(call.quantized("w", to_format(format), codes, scales, global_scale)));
}

void pack_op(const Tensor& out, const Tensor& codes, const Tensor& scales,
             const OptionalTensor& global_scale, int64_t format) {
  const Call call("pack", out);
  const QuantizedView weight =
      read_only(call.quantized("w", to_format(format), codes, scales, global_scale));
  pack(call.context(), weight, call.packed("out", weight.format, out, weight.rows, weight.columns));
}

void unpack_op(const Tensor& codes, const Tensor& scales, const Tensor& global_scale,
               const Tensor& bytes, int64_t format) {
  const Call call("unpack", bytes);
  const MutableQuantizedView out =
      call.quantized("out", to_format(format), codes, scales, global_scale);
  unpack(call.context(), read_only(call.packed("w", out.format, bytes, out.rows, out.columns)),
         out);
}

void linear_op(const Tensor& out, const Tensor& x, const OptionalTensor& x_scales,
               const OptionalTensor& x_global_scale, int64_t x_format, const Tensor& w,
               const OptionalTensor& w_scales, const OptionalTensor& w_global_scale,
               int64_t w_format, const OptionalTensor& bias, double alpha,
               const OptionalTensor& device_alpha) {
  const Call call("linear", out);
  LinearArguments arguments;
  arguments.out = call.matrix("out", out);
  if (x_scales) {
    arguments.x = read_only(call.quantized("x", to_format(x_format), x, *x_scales, x_global_scale));
  } else {
    arguments.x = read_only(call.matrix("x", x));
  }
  if (w_scales) {
    arguments.weight =
        read_only(call.quantized("w", to_format(w_format), w, *w_scales, w_global_scale));
  } else {
    const int64_t columns = std::visit([](const auto& view) { return view.columns; }, arguments.x);
    arguments.weight =
        read_only(call.packed("w", to_format(w_format), w, arguments.out.columns, columns));
  }
  arguments.bias = read_only(call.row("bias", bias));
  arguments.alpha = static_cast<float>(alpha);
  arguments.device_alpha = call.row_scales("alpha", device_alpha, 1).data;
  linear(call.context(), arguments);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def("packed_bytes(bool on_gpu, int format, int rows, int columns) -> int");
  library.def(
      "check_packable(Tensor codes, Tensor scales, Tensor? global_scale, int format) -> ()");
  library.def(
      "pack(Tensor(a!) out, Tensor codes, Tensor scales, Tensor? global_scale, int format) -> ()");
  library.def(
      "unpack(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!) global_scale, Tensor bytes, int "
      "format) -> ()");
  library.def(
      "linear(Tensor(a!) out, Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format,"
      " Tensor w, Tensor? w_scales, Tensor? w_global_scale, int w_format, Tensor? bias,"
      " float alpha, Tensor? device_alpha) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("packed_bytes", TORCH_BOX(&packed_bytes_op));
  library.impl("check_packable", TORCH_BOX(&check_packable_op));
  library.impl("pack", TORCH_BOX(&pack_op));
  library.impl("unpack", TORCH_BOX(&unpack_op));
  library.impl("linear", TORCH_BOX(&linear_op));
}

}  // namespace blockscale::bindings
