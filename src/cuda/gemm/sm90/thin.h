// Products of up to 16 tokens of floats in one launch, with their norm and their quantizer.
#pragma once

#include "core/gemm/linear.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm90 {

// It launches nothing, and returns false, for a problem that its kernel does not take.
bool try_thin_linear(const Stream& stream, const Target& target, const SharedInputProblem& problem);

}  // namespace blockscale::gpu::sm90
