// Writes one row of StagedRows. A block takes the row, and each thread chunks of 16 values.
#pragma once

#include "core/moe/layer.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"

namespace blockscale::gpu {

// Two neighbouring threads get every other 16 bytes of their chunks in bfloat16. Stores of half a
// sector would take twice as long.
__device__ __forceinline__ void trade_halves(const float (&values)[kChunk], uint4 (&halves)[2]) {
  const bool is_odd = threadIdx.x % 2 != 0;

  uint32_t words[2][4];
  BS_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t low = bf16_pair(values[2 * i], values[2 * i + 1]);
    const uint32_t high = bf16_pair(values[2 * i + 8], values[2 * i + 9]);
    const uint32_t traded = __shfl_xor_sync(~0U, is_odd ? low : high, 1);
    words[0][i] = is_odd ? traded : low;
    words[1][i] = is_odd ? high : traded;
  }
  BS_UNROLL
  for (int i = 0; i < 2; ++i) halves[i] = {words[i][0], words[i][1], words[i][2], words[i][3]};
}

// load(column, values) gives a chunk, which is zeros beyond the row. Once the first is there,
// find_targets() returns a function that calls visit(a row that is to get the values). `scale` is
// the row's, unless it is to be found here. It is returned.
template <class Load, class FindTargets>
__device__ __forceinline__ float stage_row(const StagedRows& out, float scale, Load load,
                                           FindTargets find_targets) {
  const int first = threadIdx.x * kChunk;
  const int step = blockDim.x * kChunk;
  const int end = out.padded_columns();
  float values[kChunk];
  uint32_t amax = 0;
  load(first, values);
  const auto for_each_target = find_targets();
  if (out.needs_amax()) {
#pragma unroll 1
    for (int column = first;; load(column, values)) {
      const uint32_t mine = chunk_amax(values);
      amax = larger(amax, out.format == Activations::kFp8 ? mine : finite_chunk_amax(values, mine));
      if ((column += step) >= end) break;
    }
    scale = out.scale_for(block_max(amax));
  }
  if (threadIdx.x == blockDim.x - 1 && out.scales != nullptr)
    for_each_target([&](int row) { out.scales[row] = scale; });
  const auto row_bytes = static_cast<uint32_t>(out.row_bytes());
  const auto place = [&](uint32_t row, int byte) {
    return reinterpret_cast<uint4*>(out.data + byte + uint64_t{row} * row_bytes);
  };
  const bool has_first = !out.needs_amax() || first + step >= end;
#pragma unroll 1
  for (int column = first; __any_sync(~0U, column < end); column += step) {
    if (column != first || !has_first) load(column, values);
    if (out.format == Activations::kFp8) {
      const uint4 codes = encode_fp8(values, out.needs_amax() ? scale : 1);
      if (column < end) for_each_target([&](int row) { *place(row, column) = codes; });
    } else {
      if (out.needs_amax()) round_to_nvfp4(values, scale);
      uint4 halves[2];
      trade_halves(values, halves);
      if (column >= end) continue;
      for_each_target([&](int row) {
        uint4* target = place(row, 2 * column) - threadIdx.x % 2;
        target[0] = halves[0];
        target[2] = halves[1];
      });
    }
  }
  __syncthreads();  // for the next row's block_max()
  return scale;
}

// A find_targets() for values that go to a single row.
struct OneRow {
  int row;

  __device__ auto operator()() const {
    return [row = row](auto visit) { visit(row); };
  }
};

// Blocks for the rows that may be in use: along x those of an expert, or else all.
inline dim3 row_blocks(const RowSource& source, int64_t rows) {
  constexpr int64_t kMostBlocks = 8192;
  if (!source.is_masked) return {static_cast<unsigned>(smaller(rows, kMostBlocks))};
  const int64_t likely = smaller(int64_t{2} * source.expected_rows, kMostBlocks / source.experts);
  return {static_cast<unsigned>(smaller<int64_t>(source.tokens, likely)),
          static_cast<unsigned>(source.experts)};
}

// Waits for the prior kernel, then calls visit(row, its number in the matrix) for the block's
// share. The first product lets later kernels start only once the plan is final, so it is read
// ahead.
template <class Visit>
__device__ __forceinline__ void for_each_used_row(const RowSource& source, const RowPlan& plan,
                                                  Visit visit) {
  allow_next_kernel();
  const int count = __ldcg(source.is_masked ? &plan.index[blockIdx.y] : &plan.summary->rows);
  wait_for_prior_kernel();
#pragma unroll 1
  for (int i = blockIdx.x; i < count; i += gridDim.x)
    visit(static_cast<int>(blockIdx.y * source.tokens + i), i);
}

}  // namespace blockscale::gpu
