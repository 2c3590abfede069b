// The quantizers' inner loops, in forms that compilers vectorize. See multiply.h for `Isa`.
#pragma once

#include "core/access.h"
#include "cpu/kernels.h"

namespace blockscale::cpu {

template <class Isa>
struct Quantize {
  static constexpr int kPiece = 512;

  template <DType kType>
  BS_INLINE static void load_as(MatrixView x, int64_t row, int64_t column, int count,
                                float* values) {
    x.dtype = kType;
    for (int i = 0; i < count; ++i) values[i] = load(x, row, column + i);
  }

  // Returns how many values it read.
  static int load_piece(const MatrixView& x, int64_t row, int64_t column, float (&values)[kPiece]) {
    const auto count = static_cast<int>(smaller<int64_t>(kPiece, x.columns - column));
    if (x.dtype == DType::kBFloat16) load_as<DType::kBFloat16>(x, row, column, count, values);
    if (x.dtype == DType::kFloat16) load_as<DType::kFloat16>(x, row, column, count, values);
    if (x.dtype == DType::kFloat32) load_as<DType::kFloat32>(x, row, column, count, values);
    return count;
  }

  static uint32_t row_amax(const MatrixView& x, int64_t row) {
    uint32_t amax = 0;
    float values[kPiece];
    for (int64_t column = 0; column < x.columns; column += kPiece) {
      const int count = load_piece(x, row, column, values);
      for (int i = 0; i < count; ++i) amax = larger(amax, finite_magnitude_bits(values[i]));
    }
    return amax;
  }

  template <int kBlock>
  static void row_of(const QuantizeProblem& problem, int64_t row, float global_scale) {
    float values[kPiece];
    uint8_t codes[kPiece];
    for (int64_t column = 0; column < problem.x.columns; column += kPiece) {
      const int count = load_piece(problem.x, row, column, values);
      for (int first = 0; first < count; first += kBlock) {
        uint32_t amax = 0;
#pragma omp simd reduction(max : amax)
        for (int i = first; i < first + kBlock; ++i) amax = larger(amax, magnitude_bits(values[i]));
        const BlockScale scale = block_scale(problem.rule, amax, global_scale);
        scale_byte(problem.out, row, (column + first) / kBlock) = scale.byte;
        const uint32_t mask = scale.has_codes ? 15 : 0;
#pragma omp simd
        for (int i = first; i < first + kBlock; ++i)
          codes[i] = encode(values[i], scale.multiplier) & mask;
      }
      uint8_t* out = &code_byte(problem.out, row, column / 2);
      for (int64_t i = 0; i < count / 2; ++i) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
  }

  static void row(const QuantizeProblem& problem, int64_t row, float global_scale) {
    if (problem.out.format == Format::kNvfp4) {
      row_of<block_size(Format::kNvfp4)>(problem, row, global_scale);
    } else {
      row_of<block_size(Format::kMxfp4)>(problem, row, global_scale);
    }
  }
};

}  // namespace blockscale::cpu
