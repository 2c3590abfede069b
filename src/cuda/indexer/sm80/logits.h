// The indexer's general kernels, for any GPU and alignment.
#pragma once

#include "core/indexer/ragged.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm80 {

void logits(const Stream& stream, const indexer::LogitsProblem& problem);
void logits(const Stream& stream, const indexer::RaggedLogitsProblem& problem);

}  // namespace blockscale::gpu::sm80
