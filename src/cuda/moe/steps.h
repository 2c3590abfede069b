// The expert layer's steps around its two products.
#pragma once

#include "core/moe/layer.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {

// Fills the plan and x. The plan's tiles have up to `tile_rows` rows; with 0, there are none.
void gather_rows(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
                 int tile_rows);

// From the sums to h. If the product was fused, they are activated already.
void stage_hidden(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
                  bool is_fused);

// From the results to the output, with the down projection's bias.
void combine(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers);

}  // namespace blockscale::gpu
