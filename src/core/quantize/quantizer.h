// The quantization rules, stated once for the CPU and the GPU.
#pragma once

#include "blockscale/quantize.h"
#include "blockscale/views.h"
#include "core/numbers.h"
#include "core/target.h"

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

// For a float x that a matrix product quantizes.
inline constexpr Fp8Rule kInputRule = {.pow2_scales = true};

struct Fp8Problem {
  MatrixView x;
  MutableFp8View out;
  Fp8Rule rule;
};

namespace cpu {
void run(const Target& target, const QuantizeProblem& problem);
void run(const Target& target, const Fp8Problem& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const QuantizeProblem& problem);
void run(const Target& target, const Fp8Problem& problem);
}  // namespace gpu

// An FP4 block's scale, and what turns its values into codes.
struct BlockScale {
  uint8_t byte;
  bool has_codes;  // otherwise all codes are 0
  float multiplier;
};

// What a value adds to the amax of a tensor or row, which skips infinity and NaN.
BS_INLINE uint32_t finite_magnitude_bits(float value) {
  return magnitude_bits(value) & -static_cast<uint32_t>(is_finite(value));
}

// It stops short of infinity, because 0 * infinity would be NaN.
BS_INLINE float reciprocal_magnitude(float scale) {
  return bits_float(smaller(magnitude_bits(1 / scale), kInfinityBits - 1));
}

BS_INLINE float nvfp4_global_scale(uint32_t amax_bits, float divisor) {
  return larger(bits_float(amax_bits), 1e-8F) / divisor;
}

// `amax_bits` is the largest magnitude_bits() of the block.
BS_INLINE BlockScale nvfp4_block_scale(uint32_t amax_bits, float global_scale) {
  const uint8_t rounded = float_to_e4m3(bits_float(amax_bits) / (6 * global_scale));
  const uint8_t byte = amax_bits >= kInfinityBits ? kE4m3Nan : rounded;
  const bool has_codes = (byte & 0x7F) != 0 && byte != kE4m3Nan;
  return {byte, has_codes, reciprocal_magnitude(e4m3_to_float(byte) * global_scale)};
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

template <Format kFormat>
BS_INLINE BlockScale block_scale(uint32_t amax_bits, QuantizerRule rule, float global_scale) {
  if constexpr (kFormat == Format::kNvfp4) {
    return nvfp4_block_scale(amax_bits, global_scale);
  } else {
    static_assert(kFormat == Format::kMxfp4, "each format needs a rule");
    return mxfp4_block_scale(amax_bits, rule == QuantizerRule::kMxfp4Ceil);
  }
}

BS_INLINE uint32_t encode(float value, float multiplier) {
  const float magnitude = bits_float(magnitude_bits(value)) * multiplier;
  return magnitude_to_e2m1(magnitude) | (float_bits(value) >> 28 & 8);
}

// `amax_bits` is the largest magnitude_bits() of the block. Under a NaN scale all codes are 0;
// under any other, a code is float_to_e4m3(value * reciprocal_magnitude(scale)).
BS_INLINE float fp8_block_scale(const Fp8Rule& rule, uint32_t amax_bits) {
  if (amax_bits >= kInfinityBits) return bits_float(kNanBits);
  const float scale = larger(bits_float(amax_bits), rule.amax_floor) / 448;
  return rule.pow2_scales ? bits_float(round_up(float_bits(scale), 1U << 23)) : scale;
}

struct InputScale {
  float value;
  float inverse;  // if the value is finite
};

// fp8_block_scale() under kInputRule, without the branches of a division. 448 is 1.75 * 2^8.
BS_INLINE InputScale input_scale(uint32_t amax_bits) {
  constexpr float kFloor = kInputRule.amax_floor;
  constexpr uint32_t kQuarter = 1U << 21;
  const uint32_t bits =
      ((larger(amax_bits, float_bits(kFloor)) + kQuarter - 1) & kInfinityBits) - (8U << 23);
  return {bits_float(amax_bits < kInfinityBits ? bits : kNanBits), bits_float((254U << 23) - bits)};
}

}  // namespace blockscale
