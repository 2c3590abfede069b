// The RMSNorm of a product's x.
#pragma once

#include "core/quantize/rmsnorm.h"
#include "cuda/device/chunks.cuh"
#include "cuda/device/elementwise.cuh"

namespace blockscale::gpu {

// Of kRows rows, `spacing` apart, whose loads are then on their way together. A whole warp calls
// this. Rows beyond x repeat its last.
template <bool kIdeal, int kRows>
__device__ __forceinline__ void find_inverse_rms(const MatrixView& x, int64_t first_row,
                                                 int spacing, float eps, float (&found)[kRows]) {
  constexpr int kWarpColumns = 32 * kChunk;
  constexpr int kTogether = kIdeal ? 4 / kRows : 1;
  const auto columns = static_cast<int>(x.columns);
  float factors[kRows];
  BS_UNROLL
  for (float& factor : factors) factor = 1;
#pragma unroll 1
  for (bool has_overflowed = true; has_overflowed;) {
    float sums[kRows] = {};
#pragma unroll 1
    for (int first = threadIdx.x % 32 * kChunk; first < columns;
         first += kTogether * kWarpColumns) {
      RawChunk<kChunk> raw[kTogether * kRows];
      BS_UNROLL
      for (int i = 0; i < kTogether * kRows; ++i) {
        const int64_t row = smaller(first_row + i % kRows * spacing, x.rows - 1);
        raw[i] = fetch_chunk<kIdeal>(x, row, first + i / kRows * kWarpColumns);
      }
      BS_UNROLL
      for (int i = 0; i < kTogether * kRows; ++i) {
        float values[kChunk];
        raw[i].convert(dtype_of<kIdeal>(x), values);
        float sum = 0;
        BS_UNROLL
        for (float value : values) value *= factors[i % kRows], sum = fmaf(value, value, sum);
        sums[i % kRows] += sum;
      }
    }
    has_overflowed = false;
    BS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float sum = warp_sum(sums[r]);
      found[r] = inverse_rms(sum, columns, eps, factors[r]);
      if (isinf(sum) && factors[r] == 1) factors[r] = kRescueFactor, has_overflowed = true;
    }
  }
}

template <bool kIdeal>
__device__ __forceinline__ void normalize_chunk(float (&values)[kChunk], float inv_rms,
                                                const MatrixView& weight,
                                                const RawChunk<kChunk>& raw_weight) {
  float weights[kChunk];
  raw_weight.convert(dtype_of<kIdeal>(weight), weights);
  BS_UNROLL
  for (int i = 0; i < kChunk; i += 2) {
    const uint32_t pair = bf16_pair(normalize(values[i], inv_rms, weights[i]),
                                    normalize(values[i + 1], inv_rms, weights[i + 1]));
    values[i] = bits_float(pair << 16), values[i + 1] = bits_float(pair & 0xFFFF0000);
  }
}

}  // namespace blockscale::gpu
