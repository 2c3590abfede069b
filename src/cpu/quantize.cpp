#include <mutex>

#include "core/access.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

uint32_t tensor_amax(const Context& context, const Kernels& isa, const MatrixView& x) {
  std::mutex mutex;
  uint32_t amax = 0;
  parallel_for(context, x.rows, row_grain(x.columns), [&](int64_t begin, int64_t end) {
    uint32_t part = 0;
    for (int64_t row = begin; row < end; ++row) part = larger(part, isa.row_amax(x, row));
    const std::lock_guard lock(mutex);
    amax = larger(amax, part);
  });
  return amax;
}

}  // namespace

void quantize(const Context& context, const QuantizeProblem& problem) {
  quantize_with(kernels(get_options().backend), context, problem);
}

void quantize_with(const Kernels& isa, const Context& context, const QuantizeProblem& problem) {
  const MatrixView& x = problem.x;
  const auto& scales = problem.out.global_scale;
  if (problem.rule == QuantizerRule::kNvfp4Tensor) {
    *scales.data = nvfp4_global_scale(tensor_amax(context, isa, x), problem.divisor);
  }
  parallel_for(context, x.rows, row_grain(x.columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (problem.rule == QuantizerRule::kNvfp4Row) {
        scales.data[row * scales.stride] =
            nvfp4_global_scale(isa.row_amax(x, row), problem.divisor);
      }
      isa.quantize_row(problem, row, load(scales, row));
    }
  });
}

}  // namespace blockscale::cpu
