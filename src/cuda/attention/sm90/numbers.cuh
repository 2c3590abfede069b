// Arithmetic on pairs of bfloat16 values, and the softmax's.
#pragma once

#include <cfloat>
#include <climits>

#include "cuda/device/pairs.cuh"
#include "cuda/ptx/sm90_attention.cuh"

namespace blockscale::gpu::sm90 {

// A running maximum starts here, so that no difference from it is NaN.
inline constexpr float kLowestScore = -FLT_MAX;
inline constexpr uint32_t kBf16Nan = 0x7FFF;

__device__ __forceinline__ constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(a),
                                         reinterpret_cast<const __nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  return {bits_float(pair << 16), bits_float(pair & 0xFFFF0000)};
}

// Over `kLanes` lanes that are `kStride` apart, which all get the same bits.
template <int kLanes, int kStride = 1, class T, class Combine>
__device__ __forceinline__ T over_lanes(T value, Combine combine) {
  BS_UNROLL
  for (int step = 1; step < kLanes; step *= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, step * kStride));
  return value;
}

template <int kLanes, int kStride = 1>
__device__ __forceinline__ float sum_over(float value) {
  return over_lanes<kLanes, kStride>(value, [](float a, float b) { return a + b; });
}

// None is NaN.
template <int kLanes>
__device__ __forceinline__ float max_over(float value) {
  if constexpr (kLanes == 32) {
    const auto order = [](uint32_t bits) {
      return bits ^ (static_cast<int>(bits) >> 31 & INT_MAX);
    };
    return bits_float(order(__reduce_max_sync(~0U, static_cast<int>(order(float_bits(value))))));
  }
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

// One head's softmax so far. Its neighbouring lanes each have a part of the sum.
template <int kLanes>
struct RunningSoftmax {
  float maximum = kLowestScore;
  float sum = 0;

  // Returns the factor for all that came before these scores.
  template <int kCount>
  __device__ float raise(const float (&scores)[kCount]) {
    float halves[2] = {maximum, maximum};
    BS_UNROLL
    for (int i = 0; i < kCount; ++i) halves[i % 2] = fmaxf(halves[i % 2], scores[i]);
    const float next = max_over<kLanes>(fmaxf(halves[0], halves[1]));
    const float decay = fast_exp2(maximum - next);
    maximum = next;
    sum *= decay;
    return decay;
  }

  // Then turns them into weights.
  template <int kCount>
  __device__ void weigh(float (&scores)[kCount]) {
    float sums[2] = {sum, 0};
    BS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(scores[i] - maximum);
      sums[i % 2] += scores[i];
    }
    sum = sums[0] + sums[1];
  }
};

}  // namespace blockscale::gpu::sm90
