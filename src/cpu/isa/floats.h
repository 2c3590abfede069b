// Loops over rows of floats, in forms that compilers vectorize. See multiply.h for `Isa`.
#pragma once

#include "core/access.h"
#include "core/indexer/problems.h"
#include "core/quantize/rmsnorm.h"
#include "cpu/isa/search.h"
#include "cpu/kernels.h"

namespace blockscale::cpu {

template <class Isa>
struct FloatLoops {
  template <DType kType>
  static void add_as(MatrixView x, int64_t row, bool keep, float* __restrict values) {
    x.dtype = kType;
    for (int64_t i = 0; i < x.columns; ++i)
      values[i] = keep ? values[i] + load(x, row, i) : load(x, row, i);
  }

  static void load_row(const MatrixView& x, int64_t row, bool add, float* values) {
    if (x.dtype == DType::kBFloat16) add_as<DType::kBFloat16>(x, row, add, values);
    if (x.dtype == DType::kFloat16) add_as<DType::kFloat16>(x, row, add, values);
    if (x.dtype == DType::kFloat32) add_as<DType::kFloat32>(x, row, add, values);
  }

  template <DType kType>
  static void store_as(const float* __restrict values, MutableMatrixView out, int64_t row) {
    out.dtype = kType;
    for (int64_t i = 0; i < out.columns; ++i) store(out, row, i, values[i]);
  }

  static void store_row(const float* values, const MutableMatrixView& out, int64_t row) {
    if (out.dtype == DType::kBFloat16) store_as<DType::kBFloat16>(values, out, row);
    if (out.dtype == DType::kFloat16) store_as<DType::kFloat16>(values, out, row);
    if (out.dtype == DType::kFloat32) store_as<DType::kFloat32>(values, out, row);
  }

  static uint32_t amax(const float* values, int64_t count) {
    uint32_t result = 0;
#pragma omp simd reduction(max : result)
    for (int64_t i = 0; i < count; ++i) result = larger(result, magnitude_bits(values[i]));
    return result;
  }

  // The order of the sum is the same for every instruction set.
  static double sum_of_squares(const float* values, int64_t count) {
    constexpr int kLanes = 16;
    double lanes[kLanes] = {};
    int64_t first = 0;
    for (; first + kLanes <= count; first += kLanes) {
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) lanes[i] += double{values[first + i]} * values[first + i];
    }
    double sum = 0;
    for (; first < count; ++first) sum += double{values[first]} * values[first];
    for (const double lane : lanes) sum += lane;
    return sum;
  }

  static void normalize_row(float* __restrict values, int64_t count, float inv_rms,
                            const float* weight) {
    for (int64_t i = 0; i < count; ++i) values[i] = normalize(values[i], inv_rms, weight[i]);
  }

  // `values` holds whole blocks. Each step is a loop of its own, so that each vectorizes.
  template <Format kFormat>
  static void encode_piece(const float* values, int blocks, const QuantizeProblem& problem,
                           float global_scale, uint8_t* __restrict scales,
                           uint8_t* __restrict codes) {
    constexpr int kBlock = block_size(kFormat);
    uint32_t amaxes[kPieceBlocks];
    for (int b = 0; b < blocks; ++b) amaxes[b] = amax(values + b * kBlock, kBlock);
    float multipliers[kPieceBlocks];
    uint32_t masks[kPieceBlocks];
    const QuantizerRule rule = problem.rule;
    for (int b = 0; b < blocks; ++b) {
      const BlockScale scale = block_scale<kFormat>(amaxes[b], rule, global_scale);
      scales[b] = scale.byte;
      multipliers[b] = scale.multiplier;
      masks[b] = scale.has_codes ? 15 : 0;
    }
    uint32_t nibbles[kPieceBlocks * kBlock];
    for (int b = 0; b < blocks; ++b) {
#pragma omp simd
      for (int i = 0; i < kBlock; ++i)
        nibbles[b * kBlock + i] = encode(values[b * kBlock + i], multipliers[b]) & masks[b];
    }
    for (int64_t i = 0; i < blocks * kBlock / 2; ++i)
      codes[i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4;
  }

  static void encode_fp4(const float* values, const QuantizeProblem& problem, int64_t row,
                         float global_scale) {
    const MutableQuantizedView& out = problem.out;
    const auto encode_as =
        with_format(out.format, []<class F>(F) { return &encode_piece<F::kFormat>; });
    const int64_t all_blocks = block_of(out.format, out.columns);
    for (int64_t first = 0; first < all_blocks; first += kPieceBlocks) {
      const auto blocks = static_cast<int>(smaller<int64_t>(kPieceBlocks, all_blocks - first));
      const int64_t column = first * block_size(out.format);
      uint8_t scales[kPieceBlocks];
      encode_as(values + column, blocks, problem, global_scale, scales,
                &code_byte(out, row, column / 2));
      for (int b = 0; b < blocks; ++b) scale_byte(out, row, first + b) = scales[b];
    }
  }

  static void encode_fp8(const float* values, int64_t count, float scale,
                         uint8_t* __restrict codes) {
    const float multiplier = reciprocal_magnitude(scale);
    const uint8_t mask = is_finite(scale) ? 0xFF : 0;
    for (int64_t i = 0; i < count; ++i) codes[i] = float_to_e4m3(values[i] * multiplier) & mask;
  }

  static void score_page(const float* queries, const float* weights, int64_t heads,
                         const float* keys, float* __restrict sums) {
    using indexer::kKeySize, indexer::kPageKeys;
    for (int key = 0; key < kPageKeys; ++key) sums[key] = 0;
    for (int64_t h = 0; h < heads; ++h) {
      float dots[kPageKeys] = {};
      for (int i = 0; i < kKeySize; ++i) {
        for (int key = 0; key < kPageKeys; ++key)
          dots[key] += queries[h * kKeySize + i] * keys[i * kPageKeys + key];
      }
      for (int key = 0; key < kPageKeys; ++key)
        sums[key] += weights[h] * indexer::at_least_zero(dots[key]);
    }
  }

  static constexpr int kPieceBlocks = 32;
  static constexpr FloatKernels kKernels = {load_row,
                                            store_row,
                                            amax,
                                            sum_of_squares,
                                            normalize_row,
                                            encode_fp4,
                                            SearchLoops<Isa>::search_row,
                                            encode_fp8,
                                            score_page};
};

}  // namespace blockscale::cpu
