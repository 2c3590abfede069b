// Widens a product's x to bfloat16. A thread takes 8 values.
#include "cuda/device/chunks.cuh"
#include "cuda/device/decode.cuh"
#include "cuda/gemm/inputs.h"
#include "cuda/gemm/stacked_items.cuh"

namespace blockscale::gpu {
namespace {

template <class View>
__global__ void __launch_bounds__(kFlatThreads)
    widen_kernel(const View first, const Steps steps, const Groups groups, const Items items,
                 const MutableMatrixView out) {
  begin_kernel();
  for_each_stacked_item(groups, items, [&](int64_t matrix, int64_t row, int64_t position) {
    const View x = matrix_at(first, steps, matrix);
    const int64_t column = position * kDecodedValues;
    float values[kDecodedValues];
    if constexpr (std::is_same_v<View, MatrixView>) {
      load_chunk<false>(x, row, column, values);
    } else {
      const float scale = load_block_scale(x, row, column);
      load_codes(x, row, column, values);
      BS_UNROLL
      for (float& value : values) value *= scale;
    }
    store_chunk<true>(out, matrix * out.rows + row, column, values);
  });
}

}  // namespace

void widen(const Stream& stream, const LinearProblem& problem, const MutableMatrixView& out) {
  const auto widen_from = [&]<class View>(const View& x) {
    const Items items(x.rows, x.columns / kDecodedValues);
    launch(stream, widen_kernel<View>, stacked_grid(problem.groups, items), x, problem.x_steps,
           problem.groups, items, out);
  };
  const auto* floats = std::get_if<MatrixView>(&problem.x);
  floats != nullptr ? widen_from(*floats) : widen_from(std::get<QuantizedView>(problem.x));
}

}  // namespace blockscale::gpu
