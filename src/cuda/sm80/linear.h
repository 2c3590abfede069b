// The portable GEMM.
#pragma once

#include "core/epilogue.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm80 {

// `x` is bfloat16, with rows aligned to 16 bytes. At most `max_blocks` blocks run, unless it is 0.
void linear(const Stream& stream, const MatrixView& x, const PackedView& weight,
            const Epilogue& epilogue, int max_blocks);
void linear(const Stream& stream, const MatrixView& x, const QuantizedView& weight,
            const Epilogue& epilogue, int max_blocks);

}  // namespace blockscale::gpu::sm80
