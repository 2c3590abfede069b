// The activations between an expert's two products. NaN passes through all of them.
#pragma once

#include <cmath>
#include <numbers>

#include "blockscale/moe.h"
#include "core/base.h"

namespace blockscale {

// The first product's rows for each channel of h.
BS_INLINE constexpr int rows_per_channel(ActivationKind kind) { return is_gated(kind) ? 2 : 1; }

BS_INLINE float at_most(float value, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return value > limit ? limit : value;
#endif
}

inline constexpr float kMinusLog2E = -std::numbers::log2e_v<float>;

// The sigmoid of z, from z * kMinusLog2E.
BS_INLINE float sigmoid_of_scaled(float value) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / (1 + exp2f(value));
#endif
}

BS_INLINE float swiglu(const SwiGlu& rule, float gate, float up) {
  const float g = at_most(gate, rule.limit);
  const float u = rule.up_offset - at_most(-at_most(up, rule.limit), rule.limit);
#ifdef __CUDA_ARCH__
  const float sigmoid = sigmoid_of_scaled(g * (rule.alpha * kMinusLog2E));
#else
  const float sigmoid = 1 / (1 + expf(-rule.alpha * g));
#endif
  return g * sigmoid * u;
}

// (1 + tanh(z)) / 2 is the sigmoid of 2 z, which cancels nothing for a negative gate.
BS_INLINE float gelu_by_tanh(float gate) {
  constexpr float kLinear = 1.595769122F * kMinusLog2E;  // sqrt(8 / pi)
  return gate * sigmoid_of_scaled(gate * fmaf(gate * gate, 0.044715F * kLinear, kLinear));
}

// erf() would cost a GPU twice what SwiGLU does. So the logarithm of the normal distribution's tail
// is a minimax polynomial. Up to 6.5, where the tail is 4e-11, it is off by 5e-6 of itself at most.
// Beyond, it keeps falling.
BS_INLINE float gelu(float gate) {
  const float distance = fabsf(gate);
  float tail = -1.7602886e-6F;
  BS_UNROLL
  for (const float term :
       {6.0001228e-5F, -9.170378e-4F, 8.451046e-3F, -0.05383547F, -0.45859796F, -1.1511941F, -1.0F})
    tail = fmaf(tail, distance, term);
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
#else
  tail = exp2f(tail);
#endif
  return gate * (gate < 0 ? tail : 1 - tail);
}

BS_INLINE float relu2(float up) {
  const float negated = at_most(-up, 0);
  return negated * negated;
}

// A kind without a gate ignores `gate`.
template <ActivationKind kKind>
BS_INLINE float activate(const SwiGlu& rule, float gate, float up) {
  if constexpr (kKind == ActivationKind::kSwiGlu) {
    return swiglu(rule, gate, up);
  } else if constexpr (kKind == ActivationKind::kGeGluTanh) {
    return gelu_by_tanh(gate) * up;
  } else if constexpr (kKind == ActivationKind::kGeGlu) {
    return gelu(gate) * up;
  } else {
    return relu2(up);
  }
}

// Calls visit<kind>(), so that no loop has to branch on it.
template <class Visit>
BS_INLINE void with_activation(ActivationKind kind, Visit visit) {
  if (kind == ActivationKind::kSwiGlu) {
    visit.template operator()<ActivationKind::kSwiGlu>();
  } else if (kind == ActivationKind::kGeGluTanh) {
    visit.template operator()<ActivationKind::kGeGluTanh>();
  } else if (kind == ActivationKind::kGeGlu) {
    visit.template operator()<ActivationKind::kGeGlu>();
  } else {
    visit.template operator()<ActivationKind::kRelu2>();
  }
}

}  // namespace blockscale
