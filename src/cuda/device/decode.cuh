// Eight codes of a row to floats, without their scales.
#pragma once

#include "core/access.h"

namespace blockscale::gpu {

inline constexpr int kDecodedValues = 8;

__device__ __forceinline__ void load_codes(const QuantizedView& view, int64_t row, int64_t column,
                                           float (&codes)[kDecodedValues]) {
  const uint8_t* bytes = &code_byte(view, row, column / 2);
  const uint32_t word = is_aligned(bytes, 4)
                            ? *reinterpret_cast<const uint32_t*>(bytes)
                            : bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32_t{bytes[3]} << 24;
  BS_UNROLL
  for (int i = 0; i < kDecodedValues; ++i) codes[i] = e2m1_to_float(word >> 4 * i);
}

__device__ __forceinline__ void load_codes(const Fp8View& view, int64_t row, int64_t column,
                                           float (&codes)[kDecodedValues]) {
  const uint8_t* bytes = view.codes + row * view.code_row_stride + column;
  if (column + kDecodedValues <= view.columns && is_aligned(bytes, kDecodedValues)) {
    const uint64_t word = *reinterpret_cast<const uint64_t*>(bytes);
    BS_UNROLL
    for (int i = 0; i < kDecodedValues; ++i)
      codes[i] = e4m3_to_float(static_cast<uint8_t>(word >> 8 * i));
  } else {
    BS_UNROLL
    for (int i = 0; i < kDecodedValues; ++i)
      codes[i] = column + i < view.columns ? e4m3_to_float(bytes[i]) : 0;
  }
}

}  // namespace blockscale::gpu
