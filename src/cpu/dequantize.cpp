#include <array>
#include <cstring>

#include "core/access.h"
#include "core/quantize/dequantize.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

template <class Float>
void decode_row(const QuantizedView& source, int64_t row, Float* values) {
  static const auto pairs = [] {
    std::array<std::array<Float, 2>, 256> table{};
    for (uint32_t byte = 0; byte < 256; ++byte)
      table[byte] = {e2m1_to_float(byte), e2m1_to_float(byte >> 4)};
    return table;
  }();
  for (int64_t pair = 0; pair < source.columns / 2; ++pair) {
    std::memcpy(values + 2 * pair, pairs[code_byte(source, row, pair)].data(), 2 * sizeof(Float));
  }
}

template <class Float>
void decode_row(const Fp8View& source, int64_t row, Float* values) {
  for (int64_t column = 0; column < source.columns; ++column)
    values[column] = load_code(source, row, column);
}

int block_columns(const QuantizedView& source) { return block_size(source.format); }
int block_columns(const Fp8View& source) { return source.block_columns; }

template <class View, class Float>
void dequantize_row(const View source, int64_t row, Float* values) {
  decode_row(source, row, values);
  const Float global_scale = load(source.global_scale, row);
  for (int64_t first = 0; first < source.columns; first += block_columns(source)) {
    const Float scale = load_block_scale(source, row, first);
    const int64_t end = smaller(first + block_columns(source), source.columns);
    for (int64_t i = first; i < end; ++i) values[i] = values[i] * scale * global_scale;
  }
}

}  // namespace

void run(const Target& target, const DequantizeProblem& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  const auto dequantize = [&](const auto& source) {
    for_each_row(target.context, source.rows, source.columns, [&](int64_t row, float* values) {
      if (problem.doubles != nullptr) {
        dequantize_row(source, row, problem.doubles + row * source.columns);
      } else {
        dequantize_row(source, row, values);
        isa.store_row(values, problem.out, row);
      }
    });
  };
  std::visit(dequantize, problem.source);
}

}  // namespace blockscale::cpu
