// Brings activations into the one form that the GEMM kernels read.
#pragma once

#include "blockscale/views.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {

// `out` is contiguous bfloat16, aligned to 16 bytes. Global scales are left out.
void widen(const Stream& stream, const MatrixView& x, void* out);
void widen(const Stream& stream, const QuantizedView& x, void* out);

}  // namespace blockscale::gpu
