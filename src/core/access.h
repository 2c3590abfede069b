// Reads and writes single elements of views.
#pragma once

#include "blockscale/route.h"
#include "blockscale/views.h"
#include "core/formats.h"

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

BS_INLINE int64_t load_id(const IdView& ids, int64_t token, int64_t slot) {
  const int64_t index = token * ids.row_stride + slot;
  if (ids.type == IdType::kInt64) return static_cast<const int64_t*>(ids.data)[index];
  return static_cast<const std::int32_t*>(ids.data)[index];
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

// Whether the block holds a code other than zero.
BS_INLINE bool has_codes(const QuantizedView& view, int64_t row, int64_t block) {
  const int pairs = with_format(view.format, []<class F>(F) { return F::kBlock / 2; });
  uint32_t codes = 0;
  for (int pair = 0; pair < pairs; ++pair) codes |= code_byte(view, row, block * pairs + pair);
  return (codes & 0x77) != 0;
}

BS_INLINE float load_block_scale(const QuantizedView& view, int64_t row, int64_t column) {
  return block_scale_to_float(view.format, scale_byte(view, row, block_of(view.format, column)));
}

BS_INLINE float load_code(const QuantizedView& view, int64_t row, int64_t column) {
  return e2m1_to_float(code_byte(view, row, column >> 1) >> (column & 1) * 4);
}

// Code times block scale, without the global scale. It is exact in bfloat16.
BS_INLINE float load(const QuantizedView& view, int64_t row, int64_t column) {
  return load_code(view, row, column) * load_block_scale(view, row, column);
}

template <Access kAccess>
BS_INLINE int scale_bytes(const BasicFp8View<kAccess>& view) {
  return view.scale_type == ScaleType::kFloat32 ? 4 : 1;
}

// A float x that meets MXFP4 weights as FP8 gets a scale for this many columns. Tensor cores may
// sum no more than that before float32 takes over, and each pause for a scale costs speed.
inline constexpr int kCoarseColumns = 512;

// Of the block's width, which inside the library may also be kCoarseColumns.
template <Access kAccess>
BS_INLINE int column_shift(const BasicFp8View<kAccess>& view) {
  return view.block_columns == 128 ? 7 : view.block_columns == 32 ? 5 : 9;
}

// How many rows of scales each of the view's matrices has.
template <Access kAccess>
BS_INLINE int64_t scale_rows_per_matrix(const BasicFp8View<kAccess>& view) {
  return ceil_div(view.rows / view.matrices, view.block_rows);
}

template <Access kAccess>
BS_INLINE int64_t scale_row_of(const BasicFp8View<kAccess>& view, int64_t row) {
  if (view.block_rows == 1) return row;
  const auto height = static_cast<uint32_t>(view.rows) / static_cast<uint32_t>(view.matrices);
  const int shift = view.block_rows == 128 ? 7 : 5;
  const auto index = static_cast<uint32_t>(row);
  return index / height * (((height - 1) >> shift) + 1) + (index % height >> shift);
}

// In scales, not bytes.
template <Access kAccess>
BS_INLINE int64_t scale_index(const BasicFp8View<kAccess>& view, int64_t scale_row,
                              int64_t column) {
  return scale_row * view.scale_row_stride +
         (column >> column_shift(view)) * view.scale_column_stride;
}

// A GPU waits for a load only when it first computes with it, so kernels call these two apart.
BS_INLINE uint32_t load_scale_bits(ScaleType type, const void* scales, int64_t index = 0) {
  if (type == ScaleType::kFloat32) return float_bits(static_cast<const float*>(scales)[index]);
  return static_cast<const uint8_t*>(scales)[index];
}

BS_INLINE float scale_to_float(ScaleType type, uint32_t bits) {
  return type == ScaleType::kFloat32 ? bits_float(bits) : e8m0_to_float(static_cast<uint8_t>(bits));
}

BS_INLINE uint32_t load_scale_bits(const Fp8View& view, int64_t scale_row, int64_t column) {
  return load_scale_bits(view.scale_type, view.scales, scale_index(view, scale_row, column));
}

BS_INLINE float load_block_scale(const Fp8View& view, int64_t row, int64_t column) {
  const int64_t index = scale_index(view, scale_row_of(view, row), column);
  if (view.scale_type == ScaleType::kFloat32) return static_cast<const float*>(view.scales)[index];
  return e8m0_to_float(static_cast<const uint8_t*>(view.scales)[index]);
}

BS_INLINE void store_block_scale(const MutableFp8View& view, int64_t scale_row, int64_t column,
                                 float scale) {
  static_cast<float*>(view.scales)[scale_index(view, scale_row, column)] = scale;
}

BS_INLINE float load_code(const Fp8View& view, int64_t row, int64_t column) {
  return e4m3_to_float(view.codes[row * view.code_row_stride + column]);
}

}  // namespace blockscale
