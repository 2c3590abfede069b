// An entry's arithmetic, stated once for the CPU and the GPU.
#pragma once

#include <cfloat>
#include <cmath>

#include "blockscale/attention_append.h"
#include "core/attention/tokens.h"
#include "core/quantize/rmsnorm.h"

namespace blockscale::attention {

// At the long ratio, each of kPoolParts runs of rows is pooled kPoolStep at a time. Then they
// merge.
inline constexpr int kPoolParts = 2;
inline constexpr int kPoolStep = 4;
inline constexpr int kPartTerms = kLongRatio / kPoolParts;

BS_INLINE float through_bf16(float value) { return bf16_to_float(float_to_bf16(value)); }

// For an exponent that is not positive.
BS_INLINE float decay(float exponent) {
#ifdef __CUDA_ARCH__
  float power = exponent * 1.4426950408889634F;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
#else
  return expf(exponent);
#endif
}

// One channel's softmax over tokens, as far as it has come.
struct Pool {
  float most = -FLT_MAX;  // finite, so that a score of -infinity has no weight even if it is first
  float total = 0;
  float sum = 0;

  template <int kTerms>
  BS_INLINE void add(const float (&scores)[kTerms], const float (&values)[kTerms]) {
    float new_most = most;
    BS_UNROLL
    for (const float score : scores) new_most = fmaxf(new_most, score);
    raise_to(new_most);
    BS_UNROLL
    for (int i = 0; i < kTerms; ++i) {
      const float weight = decay(scores[i] - most);
      total += weight;
      sum += weight * values[i];
    }
  }

  BS_INLINE void merge(Pool later) {
    raise_to(fmaxf(most, later.most));
    later.raise_to(most);
    total += later.total;
    sum += later.sum;
  }

  BS_INLINE float result() const {
#ifdef __CUDA_ARCH__
    return through_bf16(__fdividef(sum, total));
#else
    return through_bf16(sum / total);
#endif
  }

  BS_INLINE void raise_to(float new_most) {
    const float factor = decay(most - new_most);
    total *= factor;
    sum *= factor;
    most = new_most;
  }
};

// A sum of squares, and beside it one that cannot overflow.
struct Squares {
  float plain = 0;
  float rescued = 0;

  BS_INLINE void add(float value) {
    const float small = value * kRescueFactor;
    plain += value * value;
    rescued += small * small;
  }

  BS_INLINE void add(const Squares& other) {
    plain += other.plain;
    rescued += other.rescued;
  }

  BS_INLINE float inverse_rms(int columns, float eps) const {
    const bool fits = is_finite(plain);
    return blockscale::inverse_rms(fits ? plain : rescued, columns, eps, fits ? 1 : kRescueFactor);
  }
};

BS_INLINE float normalized(float value, float inv_rms, float weight) {
  return through_bf16(normalize(value, inv_rms, weight));
}

BS_INLINE void rotate_and_round(float& a, float& b, float cosine, float sine) {
  rotate(a, b, cosine, sine);
  a = through_bf16(a);
  b = through_bf16(b);
}

}  // namespace blockscale::attention
