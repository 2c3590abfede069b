// Sparse attention on any GPU, in one launch that is always batch-invariant.
#pragma once

#include "core/attention/sparse.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm80 {

void attend(const Target& target, const Stream& stream, const attention::SparseProblem& problem);

}  // namespace blockscale::gpu::sm80
