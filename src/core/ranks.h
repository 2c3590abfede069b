// Floats as unsigned ranks, which order as they do. -0 equals +0, and NaN is last but for
// kUnranked.
#pragma once

#include "core/numbers.h"

namespace blockscale {

inline constexpr uint32_t kUnranked = 0;

BS_INLINE uint32_t rank_of(float value) {
  const uint32_t bits = float_bits(value + 0.0F);
  const uint32_t flips = -(bits >> 31) | 0x80000000;
  return value != value ? kUnranked + 1 : bits ^ flips;
}

BS_INLINE float value_of(uint32_t rank) {
  return bits_float(rank >> 31 != 0 ? rank & kMagnitudeMask : ~rank);
}

}  // namespace blockscale
