// The indexer's Hopper kernels.
#pragma once

#include "blockscale/options.h"
#include "core/indexer/ragged.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm90 {

// Whether keys and queries are aligned to 16 bytes, and the work can be counted in 31 bits.
bool takes(const indexer::LogitsProblem& problem);
bool takes(const indexer::RaggedLogitsProblem& problem);

void logits(const Stream& stream, const Options& options, const indexer::LogitsProblem& problem);
void logits(const Stream& stream, const Options& options,
            const indexer::RaggedLogitsProblem& problem);

}  // namespace blockscale::gpu::sm90
