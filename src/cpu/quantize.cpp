// The CPU's quantizers. Each thread widens a row to floats, and works on that.
#include <algorithm>
#include <vector>

#include "core/access.h"
#include "core/quantize/rmsnorm.h"
#include "cpu/kernels.h"
#include "cpu/normalized_rows.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

uint32_t tensor_amax(const Context& context, const FloatKernels& isa, const MatrixView& x) {
  std::vector<uint32_t> amaxes(thread_count(context));
  for_each_row(context, x.rows, x.columns, [&](int64_t row, float* values) {
    isa.load_row(x, row, false, values);
    const uint32_t amax = finite_amax(isa, values, x.columns);
    if (amax > amaxes[thread_index()]) amaxes[thread_index()] = amax;
  });
  return std::ranges::max(amaxes);
}

void quantize_row(const FloatKernels& isa, const QuantizeProblem& problem, int64_t row,
                  const float* values) {
  const auto& scales = problem.out.global_scale;
  if (problem.rule == QuantizerRule::kNvfp4Row) {
    scales.data[row * scales.stride] =
        nvfp4_global_scale(finite_amax(isa, values, problem.x.columns), problem.divisor);
  }
  isa.encode_fp4(values, problem, row, load(scales, row));
}

// `values` holds `height` rows, which share one row of scales.
void quantize_band(const FloatKernels& isa, const Fp8Problem& problem, int64_t band,
                   int64_t first_row, int64_t height, const float* values) {
  const MutableFp8View& out = problem.out;
  for (int64_t column = 0; column < out.columns; column += out.block_columns) {
    const auto count = smaller<int64_t>(out.block_columns, out.columns - column);
    uint32_t amax = 0;
    for (int64_t r = 0; r < height; ++r)
      amax = larger(amax, isa.amax(values + r * out.columns + column, count));
    const float scale = fp8_block_scale(problem.rule, amax);
    store_block_scale(out, band, column, scale);
    for (int64_t r = 0; r < height; ++r) {
      isa.encode_fp8(values + r * out.columns + column, count, scale,
                     out.codes + (first_row + r) * out.code_row_stride + column);
    }
  }
}

}  // namespace

void run_with(const FloatKernels& isa, const Context& context, const QuantizeProblem& problem) {
  const MatrixView& x = problem.x;
  if (problem.rule == QuantizerRule::kNvfp4Tensor) {
    *problem.out.global_scale.data =
        nvfp4_global_scale(tensor_amax(context, isa, x), problem.divisor);
  }
  for_each_row(context, x.rows, x.columns, [&](int64_t row, float* values) {
    isa.load_row(x, row, false, values);
    quantize_row(isa, problem, row, values);
  });
}

void run(const Target& target, const QuantizeProblem& problem) {
  run_with(kernels(target.options.backend).floats, target.context, problem);
}

void run_with(const FloatKernels& isa, const Context& context, const SearchProblem& problem) {
  const MatrixView& x = problem.x;
  std::vector<float> importance(x.columns, 1);
  if (problem.importance.data != nullptr)
    isa.load_row(problem.importance, 0, false, importance.data());
  for_each_row(context, x.rows, x.columns, [&](int64_t row, float* values) {
    isa.load_row(x, row, false, values);
    isa.search_fp4(values, importance.data(), problem.quantized, row);
  });
}

void run(const Target& target, const SearchProblem& problem) {
  run_with(kernels(target.options.backend).floats, target.context, problem);
}

void run(const Target& target, const Fp8Problem& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  const MutableFp8View& out = problem.out;
  const int64_t matrix_rows = out.rows / out.matrices;
  const int64_t bands = scale_rows_per_matrix(out);
  const int64_t floats = smaller<int64_t>(out.block_rows, matrix_rows) * out.columns;
  for_each_row(target.context, out.matrices * bands, floats, [&](int64_t band, float* values) {
    const int64_t within = band % bands * out.block_rows;
    const int64_t first_row = band / bands * matrix_rows + within;
    const auto height = smaller<int64_t>(out.block_rows, matrix_rows - within);
    for (int64_t r = 0; r < height; ++r)
      isa.load_row(problem.x, first_row + r, false, values + r * out.columns);
    quantize_band(isa, problem, band, first_row, height, values);
  });
}

void run(const Target& target, const NormProblem<QuantizeProblem>& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  for_each_normalized_row(
      target.context, isa, problem.quantizer.x, problem.norm,
      [&](int64_t row, const float* values) { quantize_row(isa, problem.quantizer, row, values); });
}

void run(const Target& target, const NormProblem<Fp8Problem>& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  for_each_normalized_row(target.context, isa, problem.quantizer.x, problem.norm,
                          [&](int64_t row, const float* values) {
                            quantize_band(isa, problem.quantizer, row, row, 1, values);
                          });
}

}  // namespace blockscale::cpu
