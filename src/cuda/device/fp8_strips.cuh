// Quantizes to FP8 in blocks of one row. A thread takes chunks of 16 values, and neighbouring lanes
// share a block.
#pragma once

#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"

namespace blockscale::gpu {

// Chunks are counted in whole blocks, so that every lane of a block takes part.
template <bool kIdeal, int kWidth>
__device__ __forceinline__ void quantize_chunk(const Fp8Problem& problem, const MatrixView& x,
                                               int64_t row, int64_t out_row, int64_t chunk) {
  constexpr int kLanes = kWidth / kChunk;
  float values[kChunk];
  load_chunk<kIdeal>(x, row, chunk * kChunk, values);
  const float scale = fp8_block_scale(problem.rule, lanes_max<kLanes>(chunk_amax(values)));
  if (chunk % kLanes == 0) store_block_scale(problem.out, out_row, chunk * kChunk, scale);
  store_fp8(problem.out, out_row, chunk * kChunk, values, scale);
}

template <bool kIdeal>
__device__ __forceinline__ void prefetch_first_chunk(const MatrixView& x, const Items& chunks) {
  prefetch_chunk<kIdeal>(x, chunks.row(first_item()),
                         int64_t{chunks.position(first_item())} * kChunk);
}

}  // namespace blockscale::gpu
