// Which scales a packed weight may hold.
#pragma once

#include "core/access.h"

namespace blockscale {

// Beyond this, 6 times the scale overflows bfloat16.
inline constexpr uint8_t kLargestMxfp4Scale = 252;

// A weight's scales are numbered row by row; a row's global scale follows its block scales.
BS_INLINE int64_t scales_per_row(const QuantizedView& weight) {
  return weight.columns / block_size(weight.format) + 1;
}

BS_INLINE bool is_packable_scale(const QuantizedView& weight, int64_t row, int64_t position) {
  if (position == scales_per_row(weight) - 1) return is_finite(load(weight.global_scale, row));
  const uint8_t byte = scale_byte(weight, row, position);
  return weight.format == Format::kNvfp4 ? (byte & 0x7F) != kE4m3Nan : byte <= kLargestMxfp4Scale;
}

}  // namespace blockscale
