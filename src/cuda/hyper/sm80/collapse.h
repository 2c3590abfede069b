// pre, post_pre and head on any GPU, in up to four launches.
#pragma once

#include "core/hyper/problems.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu::sm80 {

void collapse(const Target& target, const Stream& stream, const hyper::CollapseProblem& problem);

}  // namespace blockscale::gpu::sm80
