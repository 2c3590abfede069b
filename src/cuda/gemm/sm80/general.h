// The general GEMM.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm80 {

// At most `max_blocks` blocks run, unless it is 0.
void general_linear(const Stream& stream, const Gemm& gemm, int max_blocks);

}  // namespace blockscale::gpu::sm80
