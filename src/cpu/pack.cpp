#include <algorithm>
#include <mutex>

#include "core/gemm/cpu_layout.h"
#include "core/gemm/pack.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

void copy(const Context& context, const QuantizedView& from, const MutableQuantizedView& to) {
  const int64_t blocks = block_of(from.format, from.columns);
  parallel_for(context, from.rows, row_grain(from.columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (blocks > 0)
        std::copy_n(&code_byte(from, row, 0), from.columns / 2, &code_byte(to, row, 0));
      for (int64_t block = 0; block < blocks; ++block)
        scale_byte(to, row, block) = scale_byte(from, row, block);
      to.global_scale.data[row * to.global_scale.stride] = load(from.global_scale, row);
    }
  });
}

}  // namespace

std::optional<int64_t> run(const Target& target, const PackCheckProblem& problem) {
  const QuantizedView& weight = problem.weight;
  const int64_t per_row = checks_per_row(weight);
  std::mutex mutex;
  std::optional<int64_t> first;
  parallel_for(target.context, weight.rows, row_grain(per_row), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t position = 0; position < per_row; ++position) {
        if (passes_check(weight, problem.input_format, row, position)) continue;
        const int64_t found = row * per_row + position;
        const std::lock_guard lock(mutex);
        first = std::min(first.value_or(found), found);
        return;
      }
    }
  });
  return first;
}

void run(const Target& target, const PackProblem& problem) {
  const MutablePackedView& out = problem.out;
  // The gaps are zeroed, so that equal weights pack to equal bytes.
  const Layout layout(out.format, out.rows, out.columns);
  std::fill(
      out.bytes + layout.global_scale_offset - smaller<int64_t>(layout.global_scale_offset, 4),
      out.bytes + layout.bytes, 0);
  copy(target.context, problem.weight, plain_view(out));
}

void run(const Target& target, const UnpackProblem& problem) {
  copy(target.context, plain_view(problem.weight), problem.out);
}

}  // namespace blockscale::cpu
