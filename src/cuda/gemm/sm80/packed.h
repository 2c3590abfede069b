// The portable GEMM for packed FP4 weights and bfloat16 x.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm80 {

bool suits_packed_kernel(const Gemm& gemm);

void packed_linear(const Stream& stream, const Options& options, const Gemm& gemm);

}  // namespace blockscale::gpu::sm80
