// Dequantizing. A thread takes 8 values.
#include "core/quantize/dequantize.h"
#include "cuda/device/chunks.cuh"
#include "cuda/device/decode.cuh"
#include "cuda/device/elementwise.cuh"

namespace blockscale::gpu {
namespace {

template <class View>
__global__ void __launch_bounds__(kFlatThreads)
    dequantize_kernel(const View source, const Items items, const MutableMatrixView out,
                      double* doubles) {
  begin_kernel();
  for_each_item(items, [&](int64_t row, int64_t position) {
    const int64_t column = position * kDecodedValues;
    const float global_scale = load(source.global_scale, row);
    const float scale = load_block_scale(source, row, column);
    float values[kDecodedValues];
    load_codes(source, row, column, values);
    if (doubles != nullptr) {
      BS_UNROLL
      for (int i = 0; i < kDecodedValues; ++i) {
        if (column + i < source.columns)
          doubles[row * source.columns + column + i] = double{values[i]} * scale * global_scale;
      }
      return;
    }
    BS_UNROLL
    for (float& value : values) value = value * scale * global_scale;
    store_chunk<false>(out, row, column, values);
  });
}

}  // namespace

void run(const Target& target, const DequantizeProblem& problem) {
  const Stream stream(target.context);
  const auto dequantize = [&]<class View>(const View& source) {
    const Items items(source.rows, ceil_div(source.columns, kDecodedValues));
    launch(stream, dequantize_kernel<View>, items.grid(), source, items, problem.out,
           problem.doubles);
  };
  std::visit(dequantize, problem.source);
}

}  // namespace blockscale::gpu
