#pragma once

#include "core/gemm/padding.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {

// If there is a group, this directly follows the product, and runs beside it once that allows.
void zero_padding(const Stream& stream, const ZeroPaddedProblem& problem);

}  // namespace blockscale::gpu
