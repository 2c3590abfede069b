// RMSNorm and a quantizer in one pass: x * inv_rms * weight is quantized straight from float32.
#pragma once

#include "blockscale/context.h"
#include "blockscale/quantize.h"
#include "blockscale/views.h"

namespace blockscale {

struct RmsNorm {
  // [1, K], or no data.
  MatrixView weight = {};
  float eps = 1e-6F;
  // Shaped like x, or no data. The input is then x + residual, which is also stored here.
  MutableMatrixView residual = {};
  // If set, it receives 1 / sqrt(mean(input^2) + eps) for each row.
  float* inv_rms = nullptr;
};

// `out` needs room for a global scale a row.
void rmsnorm_quantize_nvfp4(const Context& context, const MatrixView& x, const RmsNorm& norm,
                            const MutableQuantizedView& out, float divisor = kNvfp4Divisor);

// `out` has blocks of 1 x 128, float32 scales and no global scale.
void rmsnorm_quantize_fp8(const Context& context, const MatrixView& x, const RmsNorm& norm,
                          const MutableFp8View& out, const Fp8Rule& rule = {});

}  // namespace blockscale
