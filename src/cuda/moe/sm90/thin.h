// Thin expert layers: up to 16 tokens in two launches, the choice of experts included.
#pragma once

#include "core/moe/layer.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm90 {

// False, with nothing launched, if the layer is not one for these kernels.
bool try_thin_moe(const Stream& stream, const Target& target, const MoeProblem& problem);

}  // namespace blockscale::gpu::sm90
