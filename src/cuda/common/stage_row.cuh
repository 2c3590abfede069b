// Writes one row of StagedRows. A block takes the row, and each thread chunks of 16 values.
#pragma once

#include "core/expert_layer.h"
#include "cuda/common/elementwise.cuh"
#include "cuda/common/encode.cuh"

namespace blockscale::gpu {

// load(column, values) gives a chunk, which is zeros beyond the row. for_each_target(visit) calls
// visit(a row that is to get the values). `scale` is the row's, unless it is to be found here.
template <class Load, class ForEachTarget>
__device__ __forceinline__ void stage_row(const StagedRows& out, float scale, Load load,
                                          ForEachTarget for_each_target) {
  const int first = threadIdx.x * kChunk;
  const int step = blockDim.x * kChunk;
  const int end = out.padded_columns();
  float values[kChunk];
  if (out.needs_amax()) {
    // Backwards, so that the thread's first chunk is still there afterwards.
    uint32_t amax = 0;
#pragma unroll 1
    for (int column = first + (end - 1) / step * step; column >= 0; column -= step) {
      load(column, values);
      const uint32_t mine = chunk_amax(values);
      amax = larger(amax, out.format == Activations::kFp8 ? mine : finite_chunk_amax(values, mine));
    }
    scale = out.scale_for(block_max(amax));
  }
#pragma unroll 1
  for (int column = first; column < end; column += step) {
    if (column != first || !out.needs_amax()) load(column, values);
    uint4 words[2] = {};
    if (out.format == Activations::kFp8) {
      words[0] = encode_fp8(values, out.needs_amax() ? scale : 1);
    } else {
      if (out.needs_amax()) round_to_nvfp4(values, scale);
      BS_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float* v = values + 8 * i;
        words[i] = {bf16_pair(v[0], v[1]), bf16_pair(v[2], v[3]), bf16_pair(v[4], v[5]),
                    bf16_pair(v[6], v[7])};
      }
    }
    for_each_target([&](int row) {
      auto* target =
          reinterpret_cast<uint4*>(out.data + row * out.row_bytes() + column * out.element_bytes());
      target[0] = words[0];
      if (out.format != Activations::kFp8) target[1] = words[1];
      if (column == 0 && out.scales != nullptr) out.scales[row] = scale;
    });
  }
  __syncthreads();  // for the next row's block_max()
}

// Blocks for the rows that may be in use: along x those of an expert, or else all.
inline dim3 row_blocks(const RowSource& source, int64_t rows) {
  constexpr int64_t kMostBlocks = 8192;
  if (!source.is_masked) return {static_cast<unsigned>(smaller(rows, kMostBlocks))};
  const int64_t likely = smaller(int64_t{2} * source.expected_rows, kMostBlocks / source.experts);
  return {static_cast<unsigned>(smaller<int64_t>(source.tokens, likely)),
          static_cast<unsigned>(source.experts)};
}

// Calls visit(row, its number in the matrix) for the block's share, once the plan is filled.
template <class Visit>
__device__ __forceinline__ void for_each_used_row(const RowSource& source, const RowPlan& plan,
                                                  Visit visit) {
  const int count = source.is_masked ? plan.index[blockIdx.y] : plan.summary->rows;
#pragma unroll 1
  for (int i = blockIdx.x; i < count; i += gridDim.x)
    visit(static_cast<int>(blockIdx.y * source.tokens + i), i);
}

}  // namespace blockscale::gpu
