// The indexer's general kernel, for any GPU and alignment.
#pragma once

#include "core/indexer/problems.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm80 {

void logits(const Stream& stream, const indexer::LogitsProblem& problem);

}  // namespace blockscale::gpu::sm80
