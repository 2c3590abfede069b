// A chunk of values to its codes, by the rules of core/quantize/quantizer.h in fewer instructions.
#pragma once

#include "core/quantize/quantizer.h"
#include "cuda/device/chunks.cuh"

namespace blockscale::gpu {

// The largest magnitude_bits(), or some NaN's.
__device__ __forceinline__ uint32_t chunk_amax(const float (&values)[kChunk]) {
  float halves[2] = {fabsf(values[0]), fabsf(values[1])};
  const auto keep = [](float& amax, float value) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(value)));
  };
  BS_UNROLL
  for (int i = 2; i < kChunk; ++i) keep(halves[i % 2], values[i]);
  keep(halves[0], halves[1]);
  return float_bits(halves[0]);
}

// The largest finite_magnitude_bits(), given chunk_amax().
__device__ __forceinline__ uint32_t finite_chunk_amax(const float (&values)[kChunk],
                                                      uint32_t amax) {
  if (amax < kInfinityBits) return amax;
  amax = 0;
  BS_UNROLL
  for (const float value : values) amax = larger(amax, finite_magnitude_bits(value));
  return amax;
}

template <bool kSaturates>
__device__ __forceinline__ uint32_t encode_eight(const float* values, float multiplier) {
  uint32_t magnitudes = 0;
  uint32_t signs = 0;
  BS_UNROLL
  for (int i = 7; i >= 0; --i) {
    const float magnitude = fabsf(values[i]) * multiplier;
    magnitudes = magnitudes * 16 + unsaturated_e2m1(kSaturates ? fminf(magnitude, 6) : magnitude);
    signs = __funnelshift_l(float_bits(values[i]), signs, 4);
  }
  return (magnitudes - kE2m1Offset * 0x11) | (signs & 0x88888888);
}

// `amax` is the chunk's chunk_amax(), or its block's.
__device__ __forceinline__ uint2 encode_fp4(const float (&values)[kChunk], uint32_t amax,
                                            const BlockScale& scale) {
  if (scale.has_codes && bits_float(amax) * scale.multiplier < 7) {
    return {encode_eight<false>(values, scale.multiplier),
            encode_eight<false>(values + 8, scale.multiplier)};
  }
  if (!scale.has_codes) return {0, 0};
  return {encode_eight<true>(values, scale.multiplier),
          encode_eight<true>(values + 8, scale.multiplier)};
}

// `block` is the number of the chunk's block in its row.
__device__ __forceinline__ void store_fp4(const MutableQuantizedView& out, int64_t row,
                                          int64_t column, int64_t block,
                                          const float (&values)[kChunk], uint32_t amax,
                                          const BlockScale& scale) {
  scale_byte(out, row, block) = scale.byte;
  const uint2 codes = encode_fp4(values, amax, scale);
  uint8_t* target = &code_byte(out, row, column >> 1);
  if (is_aligned(target, 8)) {
    *reinterpret_cast<uint2*>(target) = codes;
    return;
  }
  BS_UNROLL
  for (int i = 0; i < 8; ++i)
    target[i] = static_cast<uint8_t>((i < 4 ? codes.x : codes.y) >> i % 4 * 8);
}

__device__ __forceinline__ uint4 encode_fp8(const float (&values)[kChunk], float scale,
                                            float multiplier) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({values[i] * multiplier, values[i + 1] * multiplier},
                                    __NV_SATFINITE, __NV_E4M3);
  };
  const auto word = [&](int i) {
    return (pair(i) | pair(i + 2) << 16) & (is_finite(scale) ? ~0U : 0);
  };
  return {word(0), word(4), word(8), word(12)};
}

__device__ __forceinline__ uint4 encode_fp8(const float (&values)[kChunk], float scale) {
  return encode_fp8(values, scale, reciprocal_magnitude(scale));
}

// Writes the codes alone. Columns beyond the row are dropped.
__device__ __forceinline__ void store_fp8(const MutableFp8View& out, int64_t row, int64_t column,
                                          const float (&values)[kChunk], float scale) {
  const uint4 codes = encode_fp8(values, scale);
  const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
  uint8_t* target = out.codes + row * out.code_row_stride + column;
  const int count = static_cast<int>(out.columns) - static_cast<int>(column);
  if (count >= kChunk && is_aligned(target, 16)) {
    *reinterpret_cast<uint4*>(target) = codes;
    return;
  }
  BS_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) target[i] = static_cast<uint8_t>(words[i / 4] >> i % 4 * 8);
  }
}

}  // namespace blockscale::gpu
