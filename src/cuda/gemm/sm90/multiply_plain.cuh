// The main loop for bfloat16 weights. Both operands stay in shared memory, and a stage is
// multiplied while the one before it ends.
#pragma once

#include "cuda/gemm/sm90/loader.cuh"

namespace blockscale::gpu::sm90 {

template <class C>
__device__ __forceinline__ void multiply_plain(SharedStorage<C>& shared, Consumer me, int stages,
                                               RingPosition<C::kStages>& position,
                                               typename C::Sums& sums) {
  static_assert(C::kSlabs == 1);
  int prior_slot = 0;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, position.advance()) {
    shared.stage_ring.wait_until_full(position);
    wgmma_fence();
    BS_UNROLL
    for (int box = 0; box < C::kStageBoxes; ++box) {
      const uint64_t weights =
          describe(shared.weights, position.slot, box * C::kRows + me.warpgroup * slab::kRows);
      const uint64_t x = describe(shared.x, position.slot, box * C::kTokens);
      BS_UNROLL
      for (int byte = 0; byte < shared_tile::kRowBytes; byte += kStepBytes)
        wgmma_bf16(sums[0], weights + byte / 16, x + byte / 16, true);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (stage > 0) release_stage(shared, prior_slot);
    prior_slot = position.slot;
  }
  wgmma_wait<0>();
  release_stage(shared, prior_slot);
  pin(sums[0]);
}

}  // namespace blockscale::gpu::sm90
