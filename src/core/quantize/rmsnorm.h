// RMSNorm's arithmetic, stated once for the CPU and the GPU.
#pragma once

#include <cmath>

#include "blockscale/rmsnorm.h"
#include "core/quantize/quantizer.h"

namespace blockscale {

// The quantizer takes the normalized rows of its x.
template <class Quantizer>
struct NormProblem {
  Quantizer quantizer;
  RmsNorm norm;
};

namespace cpu {
void run(const Target& target, const NormProblem<QuantizeProblem>& problem);
void run(const Target& target, const NormProblem<Fp8Problem>& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const NormProblem<QuantizeProblem>& problem);
void run(const Target& target, const NormProblem<Fp8Problem>& problem);
}  // namespace gpu

// If a row's sum of squares overflows, it is taken again over the values times this.
inline constexpr float kRescueFactor = 0x1p-80F;

// `sum_of_squares` is over the row's values times `factor`.
BS_INLINE float inverse_rms(float sum_of_squares, int columns, float eps, float factor = 1) {
  return factor /
         sqrtf(sum_of_squares / static_cast<float>(larger(columns, 1)) + eps * factor * factor);
}

BS_INLINE float normalize(float value, float inv_rms, float weight) {
  return value * inv_rms * weight;
}

}  // namespace blockscale
