// The portable GEMM for FP8 and bfloat16 weights, and for MXFP4 that is packed for FP8.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm80 {

bool suits_streamed_kernel(const Gemm& gemm);

void streamed_linear(const Stream& stream, const Options& options, const Gemm& gemm);

}  // namespace blockscale::gpu::sm80
