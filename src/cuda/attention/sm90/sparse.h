// Sparse attention on Hopper, in one launch.
#pragma once

#include "core/attention/sparse.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm90 {

// Whether all entries are aligned to 16 bytes, and scaled scores stay within float32.
bool takes(const attention::SparseProblem& problem);

void attend(const Stream& stream, const Options& options, const attention::SparseProblem& problem);

}  // namespace blockscale::gpu::sm90
