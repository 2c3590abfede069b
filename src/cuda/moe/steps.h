// The expert layer's steps around its two products.
#pragma once

#include "core/moe/shared.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {

// Fills the plan and x. The plan's tiles have up to `tile_rows` rows; with 0, there are none. For a
// shared expert, x can get a further row for each token.
void gather_rows(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
                 int tile_rows, bool adds_shared_rows);

// Likewise, but fills `listed` and only the scales of x. The layer is not masked, and its x is
// ideal.
void list_rows(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
               int tile_rows, const ListedRows& listed);

// Fills a shared expert's x where gather_rows() does not.
void stage_tokens(const Stream& stream, const MoeProblem& problem, const StagedRows& out);

// From the sums to h. If the product was fused, they are activated already.
void stage_hidden(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
                  bool is_fused);

// Likewise for the shared expert. The same launch stages the h of `routed`, unless that is null.
// Unfused, it must have no bias.
void stage_shared_hidden(const Stream& stream, const MoeProblem& problem,
                         const SharedBuffers& shared, const ExpertBuffers* routed, bool is_fused);

// From the results to the output, with the down projection's bias. The shared expert's results are
// added last, if they have data.
void combine(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
             const MatrixView& shared_results);

}  // namespace blockscale::gpu
