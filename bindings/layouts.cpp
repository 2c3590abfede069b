// Operators for dequantizing and for scale layouts.
#include "tensors.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

void dequantize_to(const Call& call, const Tensor& out,
                   const std::variant<QuantizedView, Fp8View>& source) {
  if (out.scalar_type() == ScalarType::Double) {
    const int64_t count =
        std::visit([](const auto& view) { return view.rows * view.columns; }, source);
    dequantize(call.context(), source,
               static_cast<double*>(call.contiguous("out", out, ScalarType::Double, count)));
  } else {
    dequantize(call.context(), source, call.matrix("out", out));
  }
}

void dequantize_fp4_op(const Tensor& out, const Tensor& codes, const Tensor& scales,
                       const OptionalTensor& global_scale, int64_t format) {
  const Call call("dequantize", out);
  dequantize_to(
      call, out,
      read_only(call.quantized("the source", to_format(format), codes, scales, global_scale)));
}

void dequantize_fp8_op(const Tensor& out, const Tensor& codes, const Tensor& scales,
                       const OptionalTensor& global_scale, int64_t block_rows,
                       int64_t block_columns, int64_t matrices) {
  const Call call("dequantize", out);
  MutableFp8View source =
      call.fp8("the source", codes, scales, {block_rows, block_columns, matrices});
  source.global_scale = call.row_scales("the source", global_scale, source.rows);
  dequantize_to(call, out, read_only(source));
}

std::uint8_t* swizzled_bytes(const Call& call, const char* name, const Tensor& tensor,
                             const MutableScaleBytes& plain, int64_t experts) {
  const int64_t bytes =
      plain.batches * swizzled_rows(plain.rows, experts) * swizzled_columns(plain.columns);
  return static_cast<std::uint8_t*>(call.contiguous(name, tensor, ScalarType::Byte, bytes));
}

void swizzle_scales_op(const Tensor& out, const Tensor& scales, const OptionalTensor& offsets) {
  const Call call("swizzle_scales", out);
  const MutableScaleBytes plain = call.scale_bytes("scales", scales);
  if (offsets) {
    const int64_t experts = offsets->numel() - 1;
    swizzle_scales(call.context(), read_only(plain),
                   static_cast<const std::int32_t*>(
                       call.contiguous("offsets", *offsets, ScalarType::Int, experts + 1)),
                   experts, swizzled_bytes(call, "out", out, plain, experts));
  } else {
    swizzle_scales(call.context(), read_only(plain), swizzled_bytes(call, "out", out, plain, 1));
  }
}

void unswizzle_scales_op(const Tensor& out, const Tensor& swizzled) {
  const Call call("unswizzle_scales", out);
  const MutableScaleBytes plain = call.scale_bytes("out", out);
  unswizzle_scales(call.context(), swizzled_bytes(call, "swizzled", swizzled, plain, 1), plain);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def(
      "dequantize_fp4(Tensor(a!) out, Tensor codes, Tensor scales, Tensor? global_scale,"
      " int format) -> ()");
  library.def(
      "dequantize_fp8(Tensor(a!) out, Tensor codes, Tensor scales, Tensor? global_scale,"
      " int block_rows, int block_columns, SymInt matrices) -> ()");
  library.def("swizzle_scales(Tensor(a!) out, Tensor scales, Tensor? offsets) -> ()");
  library.def("unswizzle_scales(Tensor(a!) out, Tensor swizzled) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("dequantize_fp4", TORCH_BOX(&dequantize_fp4_op));
  library.impl("dequantize_fp8", TORCH_BOX(&dequantize_fp8_op));
  library.impl("swizzle_scales", TORCH_BOX(&swizzle_scales_op));
  library.impl("unswizzle_scales", TORCH_BOX(&unswizzle_scales_op));
}

}  // namespace blockscale::bindings
