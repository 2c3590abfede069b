// Reads and writes single elements of views.
#pragma once

#include "blockscale/views.h"
#include "core/numbers.h"

namespace blockscale {

BS_INLINE uint32_t load_bits(const MatrixView& view, int64_t row, int64_t column) {
  const int64_t index = row * view.row_stride + column;
  if (view.dtype != DType::kFloat32) return static_cast<const uint16_t*>(view.data)[index];
  return float_bits(static_cast<const float*>(view.data)[index]);
}

BS_INLINE float element_to_float(DType dtype, uint32_t bits) {
  if (dtype == DType::kFloat32) return bits_float(bits);
  const auto half = static_cast<uint16_t>(bits);
  return dtype == DType::kBFloat16 ? bf16_to_float(half) : fp16_to_float(half);
}

BS_INLINE float load(const MatrixView& view, int64_t row, int64_t column) {
  return element_to_float(view.dtype, load_bits(view, row, column));
}

BS_INLINE void store(const MutableMatrixView& view, int64_t row, int64_t column, float value) {
  const int64_t index = row * view.row_stride + column;
  if (view.dtype == DType::kFloat32) {
    static_cast<float*>(view.data)[index] = value;
  } else {
    static_cast<uint16_t*>(view.data)[index] =
        view.dtype == DType::kBFloat16 ? float_to_bf16(value) : float_to_fp16(value);
  }
}

// Whether every row starts at a multiple of `bytes`.
template <Access kAccess>
BS_INLINE bool rows_are_aligned(const BasicMatrixView<kAccess>& view, int bytes) {
  return is_aligned(view.data, bytes) &&
         (view.rows <= 1 || (view.row_stride * element_bytes(view.dtype) & (bytes - 1)) == 0);
}

template <Access kAccess>
BS_INLINE float load(const BasicRowScales<kAccess>& scales, int64_t row) {
  return scales.data == nullptr ? 1.0F : scales.data[row * scales.stride];
}

template <Access kAccess>
BS_INLINE auto& scale_byte(const BasicQuantizedView<kAccess>& view, int64_t row, int64_t block) {
  return view.scales[row * view.scale_row_stride + block * view.scale_column_stride];
}

// The byte that holds columns 2 * pair and 2 * pair + 1.
template <Access kAccess>
BS_INLINE auto& code_byte(const BasicQuantizedView<kAccess>& view, int64_t row, int64_t pair) {
  return view.codes[row * view.code_row_stride + pair];
}

// Divides by constants, which is far cheaper than by block_size(format).
BS_INLINE int64_t block_of(Format format, int64_t column) {
  return format == Format::kNvfp4 ? column / block_size(Format::kNvfp4)
                                  : column / block_size(Format::kMxfp4);
}

BS_INLINE float load_block_scale(const QuantizedView& view, int64_t row, int64_t column) {
  return block_scale_to_float(view.format, scale_byte(view, row, block_of(view.format, column)));
}

// Code times block scale, without the global scale. It is exact in bfloat16.
BS_INLINE float load(const QuantizedView& view, int64_t row, int64_t column) {
  const uint32_t code = code_byte(view, row, column / 2) >> (column % 2 * 4);
  return e2m1_to_float(code) * load_block_scale(view, row, column);
}

}  // namespace blockscale
