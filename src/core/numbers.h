// The number formats. Every conversion rounds to nearest, ties to even. The build turns floating-
// point contraction off, so host and device give the same bits.
#pragma once

#include "core/base.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace blockscale {

inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint32_t kNanBits = 0x7FC00000;
inline constexpr uint8_t kE4m3Nan = 0x7F;
inline constexpr uint8_t kE8m0Nan = 0xFF;

// Magnitudes order as these bits do, with infinity and then NaN on top.
BS_INLINE uint32_t magnitude_bits(float value) { return float_bits(value) & kMagnitudeMask; }

BS_INLINE bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }

// Drops the low `bits` bits of a float's pattern; a carry moves on into the exponent.
BS_INLINE constexpr uint32_t round_off(uint32_t pattern, int bits) {
  return (pattern + (1U << (bits - 1)) - 1 + (pattern >> bits & 1)) >> bits;
}

// The magnitude of a narrow float with subnormals, from its exponent and mantissa fields.
template <int kMantissaBits, int kBias>
BS_INLINE float decode_magnitude(uint32_t fields) {
  const float quantum = bits_float((128 - kBias - kMantissaBits) << 23);
  if (fields < (1U << kMantissaBits)) return static_cast<float>(fields) * quantum;
  return bits_float((fields << (23 - kMantissaBits)) + ((127 - kBias) << 23));
}

// The inverse, which leaves overflow to the caller.
template <int kMantissaBits, int kBias>
BS_INLINE uint32_t encode_magnitude(uint32_t magnitude) {
  if (magnitude >= (128 - kBias) << 23) {
    return round_off(magnitude - ((127 - kBias) << 23), 23 - kMantissaBits);
  }
  // The last place of this addend is the subnormal step, so the addition does the rounding.
  constexpr uint32_t kAddend = (151 - kBias - kMantissaBits) << 23;
  return float_bits(bits_float(magnitude) + bits_float(kAddend)) - kAddend;
}

BS_INLINE float with_sign(float magnitude, uint32_t negative) {
  return bits_float(float_bits(magnitude) | negative << 31);
}

BS_INLINE float bf16_to_float(uint16_t bits) { return bits_float(uint32_t{bits} << 16); }

BS_INLINE uint16_t float_to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  if (magnitude_bits(value) > kInfinityBits) return 0x7FFF;
  return static_cast<uint16_t>(round_off(float_bits(value), 16));
#endif
}

BS_INLINE float fp16_to_float(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t fields = bits & 0x7FFFU;
  const float magnitude = fields >= 0x7C00 ? bits_float(kInfinityBits | fields << 13)
                                           : decode_magnitude<10, 15>(fields);
  return with_sign(magnitude, bits >> 15U);
#endif
}

BS_INLINE uint16_t float_to_fp16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t magnitude = magnitude_bits(value);
  if (magnitude > kInfinityBits) return 0x7FFF;
  const uint32_t fields = smaller(encode_magnitude<10, 15>(magnitude), 0x7C00U);
  return static_cast<uint16_t>(fields | (float_bits(value) >> 16 & 0x8000));
#endif
}

BS_INLINE float e4m3_to_float(uint8_t byte) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __half2float(__nv_cvt_fp8_to_halfraw(byte, __NV_E4M3));
#else
  const uint32_t fields = byte & 0x7FU;
  if (fields == kE4m3Nan) return bits_float(kNanBits);
  return with_sign(decode_magnitude<3, 7>(fields), byte >> 7U);
#endif
}

// Saturates at 448.
BS_INLINE uint8_t float_to_e4m3(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#else
  const uint32_t magnitude = magnitude_bits(value);
  if (magnitude > kInfinityBits) return kE4m3Nan;
  const uint32_t fields = smaller(encode_magnitude<3, 7>(magnitude), 0x7EU);
  return static_cast<uint8_t>(fields | (float_bits(value) >> 24 & 0x80));
#endif
}

BS_INLINE float e8m0_to_float(uint8_t byte) {
  if (byte == kE8m0Nan) return bits_float(kNanBits);
  return bits_float(byte == 0 ? 1U << 22 : uint32_t{byte} << 23);
}

// Reads the low four bits of `code`.
BS_INLINE float e2m1_to_float(uint32_t code) {
  constexpr uint32_t kDoubled = 0xC8643210;
  const auto doubled = static_cast<float>(kDoubled >> (code & 7) * 4 & 15);
  return with_sign(doubled * 0.5F, code >> 3 & 1);
}

// a * b + c where a * b is exact, so that fusing them changes nothing.
BS_INLINE float exact_multiply_add(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

inline constexpr uint32_t kE2m1Offset = 0x4B000000;

// kE2m1Offset plus the three magnitude bits of a code, for a magnitude below 7. As a function of
// it, the code is the lowest of three straight lines, and adding 2^23 rounds each to an integer.
// Positive floats order as their bits do.
BS_INLINE uint32_t unsaturated_e2m1(float magnitude) {
  const float round = bits_float(kE2m1Offset);
  const uint32_t below_two = float_bits(exact_multiply_add(magnitude, 2, round));
  const uint32_t below_four = float_bits(magnitude + (round + 2));
  const uint32_t beyond = float_bits(exact_multiply_add(magnitude, 0.5F, round + 4));
  return smaller(smaller(below_two, below_four), beyond);
}

// Saturates at 6.
BS_INLINE uint32_t magnitude_to_e2m1(float magnitude) {
  return smaller(unsaturated_e2m1(magnitude) - kE2m1Offset, 7U);
}

}  // namespace blockscale
