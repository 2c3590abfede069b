// The hyper-connections' arithmetic, stated once for the CPU and the GPU.
#pragma once

#include <cmath>

#include "blockscale/hyper.h"
#include "core/base.h"

namespace blockscale::hyper {

// Where each kind starts among a token's mixes.
inline constexpr int kFirstPost = kStreams;
inline constexpr int kFirstComb = 2 * kStreams;
inline constexpr int kCombValues = kStreams * kStreams;

// A CPU without the instruction would call a library for each value.
BS_INLINE float multiply_add(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// Within one unit in the last place. Sinkhorn's chain of 40 is the longest wait of a small call.
BS_INLINE float quick_reciprocal(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / value;
#endif
}

struct TokenGates {
  float post[kStreams];
  float comb[kCombValues];

  // One column of new stream j.
  BS_INLINE float mix(int j, float y, const float (&old)[kStreams]) const {
    float value = post[j] * y;
    BS_UNROLL
    for (int i = 0; i < kStreams; ++i) value = multiply_add(comb[kStreams * i + j], old[i], value);
    return value;
  }
};

BS_INLINE TokenGates load_gates(const Gates& gates, int64_t token) {
  TokenGates loaded{};
  BS_UNROLL
  for (int j = 0; j < kStreams; ++j) loaded.post[j] = gates.post[token * kStreams + j];
  BS_UNROLL
  for (int i = 0; i < kCombValues; ++i) loaded.comb[i] = gates.comb[token * kCombValues + i];
  return loaded;
}

BS_INLINE float collapse(const float (&pre)[kStreams], const float (&values)[kStreams]) {
  float sum = pre[0] * values[0];
  BS_UNROLL
  for (int i = 1; i < kStreams; ++i) sum = multiply_add(pre[i], values[i], sum);
  return sum;
}

// What turns a row of fn times the streams into a logit.
struct Affine {
  float scale;
  float base;

  BS_INLINE float logit(float product, float inv_rms) const {
    return multiply_add(product * inv_rms, scale, base);
  }
};

BS_INLINE Affine load_affine(const Mixer& mixer, int mix) {
  return {mixer.scale[smaller(mix / kStreams, 2)], mixer.base[mix]};
}

BS_INLINE float sigmoid(float logit) { return quick_reciprocal(1 + expf(-logit)); }
BS_INLINE float pre_weight(float logit, float eps) { return sigmoid(logit) + eps; }
BS_INLINE float post_weight(float logit) { return 2 * sigmoid(logit); }

// Sinkhorn's matrix is rows[i] * start[i][j] * columns[j]. To divide a row by its sum plus eps is
// then to add eps times its divisor to a dot product, which is the shortest chain.
struct Balance {
  float rows[kStreams] = {1, 1, 1, 1};
  float columns[kStreams] = {};

  // `start` is the softmax of each row of logits, plus eps.
  BS_INLINE Balance(const float (&start)[kCombValues], int iterations, float eps) {
    float row_divisors[kStreams] = {1, 1, 1, 1};
    float column_divisors[kStreams] = {1, 1, 1, 1};
    divide<kStreams, 1>(start, rows, eps, column_divisors, columns);
    for (int i = 1; i < iterations; ++i) {
      divide<1, kStreams>(start, columns, eps, row_divisors, rows);
      divide<kStreams, 1>(start, rows, eps, column_divisors, columns);
    }
  }

 private:
  // A line's values lie kAlong apart, and the lines kAcross.
  template <int kAlong, int kAcross>
  static BS_INLINE void divide(const float (&start)[kCombValues], const float (&others)[kStreams],
                               float eps, float (&divisors)[kStreams], float (&factors)[kStreams]) {
    BS_UNROLL
    for (int line = 0; line < kStreams; ++line) {
      divisors[line] *= eps;
      BS_UNROLL
      for (int i = 0; i < kStreams; ++i)
        divisors[line] =
            multiply_add(start[line * kAcross + i * kAlong], others[i], divisors[line]);
      factors[line] = quick_reciprocal(divisors[line]);
    }
  }
};

// `logits` are a token's from kFirstPost on.
BS_INLINE void store_gates(const MutableGates& gates, int64_t token, const Mixer& mixer,
                           const float (&logits)[kMixes - kFirstPost]) {
  float start[kCombValues];
  BS_UNROLL
  for (int i = 0; i < kCombValues; i += kStreams) {
    const float* row = logits + kFirstComb - kFirstPost + i;
    const float most = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
    float sum = 0;
    BS_UNROLL
    for (int j = 0; j < kStreams; ++j) sum += start[i + j] = expf(row[j] - most);
    BS_UNROLL
    for (int j = 0; j < kStreams; ++j)
      start[i + j] = start[i + j] * quick_reciprocal(sum) + mixer.eps;
  }
  const Balance balance(start, mixer.iterations, mixer.eps);
  BS_UNROLL
  for (int i = 0; i < kCombValues; ++i)
    gates.comb[token * kCombValues + i] =
        start[i] * balance.rows[i / kStreams] * balance.columns[i % kStreams];
  BS_UNROLL
  for (int j = 0; j < kStreams; ++j) gates.post[token * kStreams + j] = post_weight(logits[j]);
}

}  // namespace blockscale::hyper
