// A dot product that is summed in float64.
#pragma once

#include "core/base.h"

namespace blockscale::cpu {

inline float dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += static_cast<double>(a[i]) * b[i];
  return static_cast<float>(sum);
}

}  // namespace blockscale::cpu
