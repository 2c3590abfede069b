// Products of one x, which is normalized once. They then take turns.
#include <vector>

#include "core/gemm/linear.h"
#include "cpu/normalized_rows.h"

namespace blockscale::cpu {

void run(const Target& target, const SharedInputProblem& problem) {
  InputView x = problem.products.front().x;
  std::vector<uint16_t> normalized;
  if (problem.has_norm()) {
    const FloatKernels& isa = kernels(target.options.backend).floats;
    const MatrixView given = std::get<MatrixView>(x);
    normalized.resize(given.rows * given.columns);
    const MutableMatrixView out{normalized.data(), DType::kBFloat16, given.rows, given.columns,
                                given.columns};
    for_each_normalized_row(
        target.context, isa, given, {.weight = problem.norm.weight, .eps = problem.norm.eps},
        [&](int64_t row, const float* values) { isa.store_row(values, out, row); });
    x = read_only(out);
  }
  for (LinearProblem product : problem.products) {
    if (problem.has_norm()) product.x = x;
    run(target, product);
  }
}

}  // namespace blockscale::cpu
