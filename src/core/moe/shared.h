// The shared expert's part in a chunk: two dense products, on one row for each token.
//
// Its x and h are staged as the routed experts' are, so both round alike. Its first product comes
// before their second, whose results may lie where its x does.
#pragma once

#include "core/moe/layer.h"

namespace blockscale {

struct SharedBuffers {
  SharedExpert expert;
  StagedRows x;
  MutableMatrixView sums;  // of gate and up
  StagedRows h;
  MutableMatrixView results;
  bool continues_x;  // whether x is simply further rows of the routed experts' x

  SharedBuffers(const MoeProblem& problem, const SharedExpert& shared,
                const ExpertWorkspace& memory, const ExpertBuffers& routed)
      : expert(shared),
        x(staged_x(problem, shared.gate_up.activations, memory)),
        sums{memory.shared_middle, sum_type(shared), problem.source.tokens,
             problem.sum_columns(problem.shared_width), problem.sum_columns(problem.shared_width)},
        h(staged_h({shared.down.activations, problem.shared_width, memory.shared_inner,
                    memory.shared_scales})),
        results{nullptr, DType::kBFloat16, problem.source.tokens, problem.hidden, problem.hidden},
        continues_x(x.format == routed.x.format) {
    const int64_t before = problem.source.rows();
    uint8_t* own = memory.outer + before * RowSizes(problem.hidden, 0, 0).outer;
    results.data = own;
    x.data = continues_x ? x.data + before * x.row_bytes() : own;
    if (x.scales != nullptr) x.scales += before;
    if (x.block_scales != nullptr) x.block_scales += before * x.blocks();
  }

  LinearProblem gate_up() const { return staged_product(expert.gate_up.weight, x, sums); }
  LinearProblem down(const MutableMatrixView& out) const {
    return staged_product(expert.down.weight, h, out);
  }
};

inline std::optional<SharedBuffers> shared_buffers(const MoeProblem& problem,
                                                   const ExpertWorkspace& memory,
                                                   const ExpertBuffers& routed) {
  if (!problem.shared) return std::nullopt;
  return SharedBuffers(problem, *problem.shared, memory, routed);
}

}  // namespace blockscale
