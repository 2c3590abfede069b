// Brings FP8 block scales, in any strides and of either type, to the consumers.
//
// The scale warps fill a ring of their own, a chunk at a time. Neighbouring lanes take neighbouring
// blocks of K, so a load touches only a few sectors whether scales are stored by rows or by
// columns.
#pragma once

#include "cuda/sm90/loader.cuh"

namespace blockscale::gpu::sm90 {

// With weight slabs, a thread needs tokens 2 q, 2 q + 1, 2 q + 8 and 2 q + 9 of each 16. With token
// slabs, it needs g and g + 8. Those lie side by side.
template <class C>
__device__ __forceinline__ int scale_place(int token) {
  if (C::kHasTokenSlabs) return (token & ~15) | (token & 7) << 1 | (token & 8) >> 3;
  return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
}

// The scales that a run of stages needs.
template <class C>
__device__ __forceinline__ plan::StageRange scale_range(const GemmParams& params,
                                                        plan::StageRange stages) {
  return {stages.begin * C::kStageK >> params.scale_shift,
          ((stages.end * C::kStageK - 1) >> params.scale_shift) + 1};
}

// `thread` counts the scale warps' threads. Blocks beyond K multiply zeros, so any scale will do.
template <class C, ScaleType kType>
__device__ __forceinline__ void fill_chunk(const GemmParams& params, const Work& work,
                                           int first_block, int thread,
                                           typename C::ScaleChunk& chunk) {
  constexpr int kPassTokens = C::kScaleWarps * kWarpThreads / C::kChunkBlocks;
  constexpr int kPasses = ceil_div(C::kTokens, kPassTokens);
  constexpr int kInFlight = ceil_div(kPasses, ceil_div(kPasses, C::kGroups > 2 ? 6 : 16));
  const int block = smaller(first_block + thread % C::kChunkBlocks, params.last_scale);
  uint32_t weight_bits = 0;
  if constexpr (!C::kIsPacked) {
    const ScaleGrid& grid = params.weight_scales;
    const int row = smaller(work.row, static_cast<int>(params.epilogue.out.columns) - 1);
    weight_bits =
        load_scale_bits(grid.type, grid.data + work.group * grid.step +
                                       row / 128 * grid.row_stride + block * grid.column_stride);
  }
  const ScaleGrid& grid = params.x_scales;
  const int tokens = work.tokens;
  int token = thread / C::kChunkBlocks;
  const char* source = grid.data + work.group * grid.step + (work.token + token) * grid.row_stride +
                       block * grid.column_stride;
  float* scales = chunk.scales[thread % C::kChunkBlocks];
#pragma unroll 1
  for (; token < tokens; token += kInFlight * kPassTokens) {
    uint32_t bits[kInFlight] = {};
    BS_UNROLL
    for (int i = 0; i < kInFlight; ++i, source += kPassTokens * grid.row_stride) {
      if (token + i * kPassTokens < tokens) bits[i] = load_scale_bits(kType, source);
    }
    const float factor = C::kIsPacked ? 1 : scale_to_float(params.weight_scales.type, weight_bits);
    BS_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int mine = token + i * kPassTokens;
      if (mine < tokens) scales[scale_place<C>(mine)] = scale_to_float(kType, bits[i]) * factor;
    }
  }
}

template <class C>
__device__ __forceinline__ void fill_terms(const GemmParams& params, const Work& work, int thread,
                                           typename C::ScaleChunk& chunk) {
  const Epilogue epilogue = of_group(params.epilogue, work.group);
#pragma unroll 1
  for (int i = thread; i < C::kRows; i += C::kScaleWarps * kWarpThreads) {
    const int row = smaller(work.row + i, static_cast<int>(epilogue.out.columns) - 1);
    chunk.terms[i] = row_terms(epilogue, fetch_row_terms(epilogue, row));
  }
}

template <class C>
__device__ __forceinline__ void run_scale_warp(const GemmParams& params, SharedStorage<C>& shared) {
  const int thread = static_cast<int>(threadIdx.x) - (C::kWarps + 1) * kWarpThreads;
  const plan::StageRange blocks = scale_range<C>(params, my_stages<C>(params));
  RingPosition<kScaleSlots> position;
  wait_for_prior_kernel();
  for_each_work(shared, [&](const Work& work) {
#pragma unroll 1
    for (int first = blocks.begin; first < blocks.end; first += C::kChunkBlocks) {
      shared.scale_ring.wait_until_empty(position);
      auto& chunk = shared.chunks[position.slot];
      if (params.x_scales.type == ScaleType::kFloat32) {
        fill_chunk<C, ScaleType::kFloat32>(params, work, first, thread, chunk);
      } else {
        fill_chunk<C, ScaleType::kE8m0>(params, work, first, thread, chunk);
      }
      if (C::kHasTokenSlabs && first + C::kChunkBlocks >= blocks.end)
        fill_terms<C>(params, work, thread, chunk);
      shared.scale_ring.mark_full(position);
      position.advance();
    }
    return true;
  });
}

// A consumer warp's side of the ring.
template <class C>
class ScaleReader {
 public:
  __device__ explicit ScaleReader(SharedStorage<C>& shared) : shared_(shared) {}

  // The next block's scales, in the order of scale_place().
  __device__ const float* next() {
    if (block_ == C::kChunkBlocks) release();
    if (block_ == 0) shared_.scale_ring.wait_until_full(position_);
    return chunk().scales[block_++];
  }

  __device__ const typename C::ScaleChunk& chunk() const { return shared_.chunks[position_.slot]; }

  // Each tile ends with this.
  __device__ void release() {
    shared_.scale_ring.mark_empty(position_);
    position_.advance();
    block_ = 0;
  }

 private:
  SharedStorage<C>& shared_;
  RingPosition<kScaleSlots> position_;
  int block_ = 0;
};

// sums += part * its token's scale, for weight slabs.
template <class C>
__device__ __forceinline__ void add_scaled(const typename C::Sums& part, const float* scales,
                                           typename C::Sums& sums) {
  BS_UNROLL
  for (int first = 0; first < C::kWidth / 2; first += 8) {
    const float4 four = reinterpret_cast<const float4*>(scales)[first / 2 + lane_index() % 4];
    const float mine[4] = {four.x, four.y, four.z, four.w};
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      BS_UNROLL
      for (int i = first; i < smaller(first + 8, C::kWidth / 2); ++i)
        sums[s][i] = fmaf(part[s][i], mine[i / 4 % 2 * 2 + i % 2], sums[s][i]);
    }
  }
}

}  // namespace blockscale::gpu::sm90
