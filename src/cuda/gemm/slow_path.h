// Tells the caller why a large product gets the general kernel.
#pragma once

#include "blockscale/context.h"
#include "cuda/gemm/gemm.h"

namespace blockscale::gpu {

// Once a process for each cause.
void warn_if_large(const Context& context, const Gemm& gemm);

}  // namespace blockscale::gpu
