// Quantizers. docs/formats.md states the rounding rules; the CPU and the GPU give the same bytes.
#pragma once

#include <cstdint>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

enum class ScaleRounding : std::uint8_t {
  kCeil,   // the smallest power of two that clips nothing
  kFloor,  // the OCP rule
};

enum class GlobalScale : std::uint8_t {
  kTensor,  // computed over all of x and written to out.global_scale.data[0]
  kRow,     // computed for each row and written to out.global_scale
  kGiven,   // read from out.global_scale
};

inline constexpr float kNvfp4Divisor = 6 * 448;

struct Fp8Rule {
  bool pow2_scales = false;
  float amax_floor = 1e-10F;
};

// `out` has float32 scales and no global scale.
void quantize_fp8(const Context& context, const MatrixView& x, const MutableFp8View& out,
                  const Fp8Rule& rule = {});

void quantize_mxfp4(const Context& context, const MatrixView& x, const MutableQuantizedView& out,
                    ScaleRounding rounding = ScaleRounding::kCeil);

// A computed global scale is max(amax, 1e-8) / divisor.
void quantize_nvfp4(const Context& context, const MatrixView& x, const MutableQuantizedView& out,
                    GlobalScale global_scale = GlobalScale::kTensor, float divisor = kNvfp4Divisor);

// Improves what an FP4 quantizer made of x: each block gets the scale with the least squared error,
// and new codes. `importance` is [1, K] and weighs the columns; without data, they count alike.
void search_scales(const Context& context, const MatrixView& x,
                   const MutableQuantizedView& quantized, const MatrixView& importance = {});

}  // namespace blockscale
