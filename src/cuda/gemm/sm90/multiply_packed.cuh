// The GEMM's main loop for packed FP4 weights: PackedLoop, on its stages and its scales.
#pragma once

#include "cuda/gemm/sm90/scales.cuh"
#include "cuda/sm90/packed_loop.cuh"

namespace blockscale::gpu::sm90 {

// A consumer's way through the GEMM's stages. With an FP8 x, it waits for each stage one early, so
// that weights are always read a batch before they are decoded. That slows the other loops.
template <class C>
struct GemmStages {
  static constexpr bool kLooksAhead = C::kIsFp8;

  SharedStorage<C>& shared;
  RingPosition<C::kStages>& position;
  RingPosition<C::kStages> ahead = position;

  __device__ int slot() const { return position.slot; }
  __device__ void wait() { shared.stage_ring.wait_until_full(position); }
  __device__ void advance() { position.advance(); }
  __device__ void release(int slot) { release_stage(shared, slot); }
  __device__ uint64_t x() const { return describe(shared.x, position.slot, 0); }
  __device__ const auto& weights() const { return shared.weights[position.slot]; }

  // To save a branch, a tile's last stage stands in for the one after it.
  __device__ void look_ahead(bool exists) {
    if (exists) ahead.advance();
    shared.stage_ring.wait_until_full(ahead);
  }
  __device__ const auto& weights_ahead() const { return shared.weights[ahead.slot]; }
};

// FP8 tensor cores keep only about 14 bits of a sum, so float32 takes over at each scale of x,
// which spans `period` stages. A scheduler has too few warps to hide a branch, so only the outer
// loop deals with the scales' ring.
template <class C, class Loop>
__device__ __forceinline__ void sum_scaled(Loop& loop, plan::StageRange stages, int period,
                                           ScaleReader<C>& scales, typename C::Sums& sums) {
  static_assert(C::kStageK == 128, "a stage has one scale");
  typename C::Sums part;
  int stage = stages.begin;
#pragma unroll 1
  do {
    if (stage != stages.begin) scales.release();
    const auto* block = scales.next_chunk();
    const int chunk_end = smaller((stage & -period) + C::kChunkBlocks * period, stages.end);
#pragma unroll 1
    do {
      const int count = period == 1 ? 1 : smaller((stage & -period) + period, stages.end) - stage;
      loop.sum(count, part);
      add_scaled<C>(part, *block++, sums);
      stage += count;
    } while (stage < chunk_end);
  } while (stage < stages.end);
}

template <bool kIsExtreme, class C>
__device__ __forceinline__ void multiply_packed(const GemmParams& params, SharedStorage<C>& shared,
                                                Consumer me, plan::StageRange stages,
                                                RingPosition<C::kStages>& position,
                                                ScaleReader<C>& scales, typename C::Sums& sums) {
  GemmStages<C> ring{shared, position};
  PackedLoop<kIsExtreme, C, GemmStages<C>> loop(ring, me, stages.end - stages.begin);
  if constexpr (C::kIsFp8) {
    const int period = (1 << params.scale_shift) / C::kStageK;
    if (!kIsExtreme && period == 1) {
      sum_scaled(loop, stages, 1, scales, sums);  // which compiles to a shorter loop
    } else {
      sum_scaled(loop, stages, period, scales, sums);
    }
  } else {
    loop.sum(stages.end - stages.begin, sums);
  }
}

}  // namespace blockscale::gpu::sm90
