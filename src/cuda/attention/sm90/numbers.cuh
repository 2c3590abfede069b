// Arithmetic on pairs of bfloat16 values, and the softmax's.
#pragma once

#include <cfloat>

#include "cuda/device/pairs.cuh"
#include "cuda/ptx/sm90_attention.cuh"

namespace blockscale::gpu::sm90 {

// A running maximum starts here, so that no difference from it is NaN.
inline constexpr float kLowestScore = -FLT_MAX;
inline constexpr uint32_t kBf16Nan = 0x7FFF;

// small_pair() gives values that are 2^120 too small. Up to this byte, a scale can make up for it.
inline constexpr uint32_t kSmallShift = 120;
inline constexpr uint32_t kLargestUsualScale = 254 - kSmallShift;

// Two E4M3 codes of a word, with their fields at the low end of bfloat16's. NaN becomes 480.
template <int kFirst, int kSecond>
__device__ __forceinline__ uint32_t small_pair(uint32_t word) {
  return signed_bytes<kFirst, kSecond>(word) << 4 & 0x87F087F0;
}

__device__ __forceinline__ constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

// 2 to this power, as a bfloat16 pair.
__device__ __forceinline__ constexpr uint32_t power_pair(uint32_t exponent) {
  return twice((127 + exponent) << 7);
}

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(a),
                                         reinterpret_cast<const __nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  return {bits_float(pair << 16), bits_float(pair & 0xFFFF0000)};
}

// Over `kLanes` neighbouring lanes, which all get the same bits.
template <int kLanes, class T, class Combine>
__device__ __forceinline__ T over_lanes(T value, Combine combine) {
  BS_UNROLL
  for (int step = 1; step < kLanes; step *= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, step));
  return value;
}

template <int kLanes>
__device__ __forceinline__ float sum_over(float value) {
  return over_lanes<kLanes>(value, [](float a, float b) { return a + b; });
}

template <int kLanes>
__device__ __forceinline__ float max_over(float value) {
  return over_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

// The largest magnitude_bits() among the lanes' bfloat16 pairs.
template <int kLanes, int kPairs>
__device__ __forceinline__ uint32_t amax_over(const uint32_t (&pairs)[kPairs]) {
  uint32_t two = 0;
  BS_UNROLL
  for (const uint32_t pair : pairs) two = __vmaxu2(two, pair & 0x7FFF7FFF);
  const uint32_t amax = larger(two << 16, two & 0xFFFF0000);
  if constexpr (kLanes == 32) return __reduce_max_sync(~0U, amax);
  return over_lanes<kLanes>(amax, [](uint32_t a, uint32_t b) { return larger(a, b); });
}

// One head's softmax so far. Four neighbouring lanes share it, and each has a part of the sum.
struct RunningSoftmax {
  float maximum = kLowestScore;
  float sum = 0;

  // Turns scores into weights, and returns the factor for all that came before.
  template <int kCount>
  __device__ float add(float (&scores)[kCount]) {
    float halves[2] = {maximum, maximum};
    BS_UNROLL
    for (int i = 0; i < kCount; ++i) halves[i % 2] = fmaxf(halves[i % 2], scores[i]);
    const float next = max_over<4>(fmaxf(halves[0], halves[1]));
    const float decay = fast_exp2(maximum - next);
    maximum = next;
    sum *= decay;
    BS_UNROLL
    for (float& score : scores) {
      score = fast_exp2(score - maximum);
      sum += score;
    }
    return decay;
  }
};

}  // namespace blockscale::gpu::sm90
