#include "core/gemm/padding.h"

#include <cstring>

namespace blockscale::cpu {

void run(const Target& /*target*/, const MarkRowsProblem& problem) {
  int group = 0;
  for (int row = 0; row < problem.rows; ++row) {
    while (row % kIndexedRun == 0 && group < problem.groups && problem.ends[group] <= row) ++group;
    problem.index[row] = group < problem.groups && row < problem.ends[group] ? group : -1;
  }
}

void run(const Target& target, const ZeroPaddedProblem& problem) {
  const Groups& groups = problem.product.groups;
  const MutableMatrixView& out = problem.product.epilogue.out;
  run(target, problem.product);
  for (int row = 0; row < groups.tokens; ++row) {
    const bool has_group = groups.segment(row / kIndexedRun, 0).tokens > 0;
    if (has_group ? groups.index[row] < 0 : problem.zeros == Zeros::kAll)
      std::memset(matrix_at(out, {out.row_stride}, row).data, 0,
                  out.columns * element_bytes(out.dtype));
  }
}

}  // namespace blockscale::cpu
