// Quantizes a product's x to FP8.
#include "cuda/device/fp8_strips.cuh"
#include "cuda/gemm/inputs.h"
#include "cuda/gemm/stacked_items.cuh"

namespace blockscale::gpu {
namespace {

template <bool kIdeal, int kWidth>
__global__ void __launch_bounds__(kFlatThreads)
    quantize_stack(const Fp8Problem problem, const Steps steps, const Groups groups,
                   const Items chunks) {
  prefetch_first_chunk<kIdeal>(matrix_at(problem.x, steps, blockIdx.y), chunks);
  begin_kernel();
  for_each_stacked_item(groups, chunks, [&](int64_t matrix, int64_t row, int64_t chunk) {
    quantize_chunk<kIdeal, kWidth>(problem, matrix_at(problem.x, steps, matrix), row,
                                   matrix * groups.tokens + row, chunk);
  });
}

}  // namespace

void quantize_input(const Stream& stream, const LinearProblem& problem, const MutableFp8View& out) {
  const auto& x = std::get<MatrixView>(problem.x);
  const bool ideal = is_ideal(x) && problem.x_steps.data % 8 == 0;
  const auto kernel =
      out.block_columns == 128
          ? (ideal ? quantize_stack<true, 128> : quantize_stack<false, 128>)
          : (ideal ? quantize_stack<true, kCoarseColumns> : quantize_stack<false, kCoarseColumns>);
  const Items chunks(out.rows, round_up(out.columns, out.block_columns) / kChunk);
  launch(stream, kernel, stacked_grid(problem.groups, chunks), {x, out, kInputRule},
         problem.x_steps, problem.groups, chunks);
}

}  // namespace blockscale::gpu
