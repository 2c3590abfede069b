// Dequantizing, and widening activations for the GEMMs. A thread takes 8 values.
#include "cuda/backend.h"
#include "cuda/common/chunks.cuh"
#include "cuda/common/elementwise.cuh"
#include "cuda/common/inputs.h"

namespace blockscale::gpu {
namespace {

constexpr int kValues = 8;

__device__ __forceinline__ void load_codes(const QuantizedView& view, int64_t row, int64_t column,
                                           float (&codes)[kValues]) {
  const uint8_t* bytes = &code_byte(view, row, column / 2);
  const uint32_t word = is_aligned(bytes, 4)
                            ? *reinterpret_cast<const uint32_t*>(bytes)
                            : bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32_t{bytes[3]} << 24;
  BS_UNROLL
  for (int i = 0; i < kValues; ++i) codes[i] = e2m1_to_float(word >> 4 * i);
}

__device__ __forceinline__ void load_codes(const Fp8View& view, int64_t row, int64_t column,
                                           float (&codes)[kValues]) {
  const uint8_t* bytes = view.codes + row * view.code_row_stride + column;
  if (column + kValues <= view.columns && is_aligned(bytes, kValues)) {
    const uint64_t word = *reinterpret_cast<const uint64_t*>(bytes);
    BS_UNROLL
    for (int i = 0; i < kValues; ++i) codes[i] = e4m3_to_float(static_cast<uint8_t>(word >> 8 * i));
  } else {
    BS_UNROLL
    for (int i = 0; i < kValues; ++i)
      codes[i] = column + i < view.columns ? e4m3_to_float(bytes[i]) : 0;
  }
}

template <class View>
__global__ void __launch_bounds__(kFlatThreads)
    dequantize_kernel(const View source, const Items items, const MutableMatrixView out,
                      double* doubles) {
  begin_kernel();
  for_each_item(items, [&](int64_t row, int64_t position) {
    const int64_t column = position * kValues;
    const float global_scale = load(source.global_scale, row);
    const float scale = load_block_scale(source, row, column);
    float values[kValues];
    load_codes(source, row, column, values);
    if (doubles != nullptr) {
      BS_UNROLL
      for (int i = 0; i < kValues; ++i) {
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

template <class View>
__global__ void __launch_bounds__(kFlatThreads)
    widen_kernel(const View first, const Steps steps, const Groups groups, const Items items,
                 const MutableMatrixView out) {
  begin_kernel();
  for_each_stacked_item(groups, items, [&](int64_t matrix, int64_t row, int64_t position) {
    const View x = matrix_at(first, steps, matrix);
    const int64_t column = position * kValues;
    float values[kValues];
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

void dequantize(const Context& context, const DequantizeProblem& problem) {
  const Stream stream(context);
  const auto run = [&]<class View>(const View& source) {
    const Items items(source.rows, ceil_div(source.columns, kValues));
    launch(stream, dequantize_kernel<View>, items.grid(), source, items, problem.out,
           problem.doubles);
  };
  std::visit(run, problem.source);
}

void widen(const Stream& stream, const LinearProblem& problem, const MutableMatrixView& out) {
  const auto run = [&]<class View>(const View& x) {
    const Items items(x.rows, x.columns / kValues);
    launch(stream, widen_kernel<View>, stacked_grid(problem.groups, items), x, problem.x_steps,
           problem.groups, items, out);
  };
  const auto* floats = std::get_if<MatrixView>(&problem.x);
  floats != nullptr ? run(*floats) : run(std::get<QuantizedView>(problem.x));
}

}  // namespace blockscale::gpu
