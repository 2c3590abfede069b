// The search for FP4's block scales. A thread takes a block, and its instructions bound the kernel.
#include "core/quantize/search.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"

namespace blockscale::gpu {
namespace {

template <Format kFormat>
__global__ void __launch_bounds__(kFlatThreads)
    search_kernel(const SearchProblem problem, const Items blocks) {
  constexpr int kBlock = FormatTraits<kFormat>::kBlock;
  begin_kernel();
  for_each_item(blocks, [&](int64_t row, int64_t block) {
    const int64_t column = block * kBlock;
    float values[kBlock];
    float importance[kBlock];
    BS_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      values[i] = load(problem.x, row, column + i);
      importance[i] =
          problem.importance.data == nullptr ? 1 : load(problem.importance, 0, column + i);
    }
    const MutableQuantizedView& out = problem.quantized;
    const BlockSearch<kFormat> search(values, importance, load(out.global_scale, row));
    const BlockScale scale = search.best(scale_byte(out, row, block));
    BS_UNROLL
    for (int first = 0; first < kBlock; first += kChunk) {
      float chunk[kChunk];
      BS_UNROLL
      for (int i = 0; i < kChunk; ++i) chunk[i] = values[first + i];
      store_fp4(out, row, column + first, block, chunk, search.amax(), scale);
    }
  });
}

}  // namespace

void run(const Target& target, const SearchProblem& problem) {
  const Format format = problem.quantized.format;
  const Items blocks(problem.x.rows, block_of(format, problem.x.columns));
  const auto kernel = with_format(format, []<class F>(F) { return &search_kernel<F::kFormat>; });
  launch(Stream(target.context), kernel, blocks.grid(), problem, blocks);
}

}  // namespace blockscale::gpu
