// pre, post_pre and head on Hopper, in one launch.
#pragma once

#include "core/hyper/problems.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm90 {

// Whether the device runs a cluster that is large enough to hold fn.
bool takes(const Stream& stream, const hyper::CollapseProblem& problem);

void collapse(const Stream& stream, const Target& target, const hyper::CollapseProblem& problem);

}  // namespace blockscale::gpu::sm90
