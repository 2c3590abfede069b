// The FP4 quantization rules, stated once for the CPU and the GPU.
#pragma once

#include "blockscale/views.h"
#include "core/numbers.h"

namespace blockscale {

enum class QuantizerRule : uint8_t {
  kMxfp4Ceil,
  kMxfp4Floor,
  kNvfp4Tensor,  // the three sources of NVFP4's global scale
  kNvfp4Row,
  kNvfp4Given,
};

struct QuantizeProblem {
  MatrixView x;
  MutableQuantizedView out;
  QuantizerRule rule = QuantizerRule::kMxfp4Ceil;
  float divisor = 1;
};

// A block's scale, and what turns its values into codes.
struct BlockScale {
  uint8_t byte;
  bool has_codes;  // otherwise all codes are 0
  float multiplier;
};

// What a value adds to the amax of a tensor or row, which skips infinity and NaN.
BS_INLINE uint32_t finite_magnitude_bits(float value) {
  return is_finite(value) ? magnitude_bits(value) : 0;
}

BS_INLINE float nvfp4_global_scale(uint32_t amax_bits, float divisor) {
  return larger(bits_float(amax_bits), 1e-8F) / divisor;
}

// `amax_bits` is the largest magnitude_bits() of the block.
BS_INLINE BlockScale nvfp4_block_scale(uint32_t amax_bits, float global_scale) {
  if (amax_bits >= kInfinityBits) return {kE4m3Nan, false, 0};
  const uint8_t byte = float_to_e4m3(bits_float(amax_bits) / (6 * global_scale));
  const float scale = e4m3_to_float(byte);
  if (scale == 0 || byte == kE4m3Nan) return {byte, false, 0};
  // Under a tiny given global scale the reciprocal overflows, and 0 * infinity would be NaN.
  constexpr uint32_t kLargestFinite = kInfinityBits - 1;
  const uint32_t reciprocal = magnitude_bits(1 / (scale * global_scale));
  return {byte, true, bits_float(smaller(reciprocal, kLargestFinite))};
}

BS_INLINE BlockScale mxfp4_block_scale(uint32_t amax_bits, bool round_up) {
  if (amax_bits >= kInfinityBits) return {kE8m0Nan, false, 0};
  uint32_t byte = larger(amax_bits >> 23, 2U) - 2;
  if (round_up) {
    const uint32_t ratio = float_bits(bits_float(amax_bits) / 6);
    byte = ratio <= float_bits(e8m0_to_float(0)) ? 0 : ceil_div(ratio, 1U << 23);
  }
  return {static_cast<uint8_t>(byte), true, bits_float((254 - byte) << 23)};
}

BS_INLINE BlockScale block_scale(QuantizerRule rule, uint32_t amax_bits, float global_scale) {
  if (rule == QuantizerRule::kMxfp4Ceil || rule == QuantizerRule::kMxfp4Floor) {
    return mxfp4_block_scale(amax_bits, rule == QuantizerRule::kMxfp4Ceil);
  }
  return nvfp4_block_scale(amax_bits, global_scale);
}

BS_INLINE uint32_t encode(float value, float multiplier) {
  const float magnitude = bits_float(magnitude_bits(value)) * multiplier;
  return magnitude_to_e2m1(magnitude) | (float_bits(value) >> 28 & 8);
}

// Eight values to eight codes, the first in the lowest nibble.
BS_INLINE uint32_t encode_eight(const float* values, const BlockScale& scale) {
  uint32_t word = 0;
  BS_UNROLL
  for (int i = 0; i < 8; ++i) word |= encode(values[i], scale.multiplier) << 4 * i;
  return scale.has_codes ? word : 0;
}

}  // namespace blockscale
