// The main loop for FP8 weights. Both operands stay in shared memory.
//
// A warpgroup multiplies 128 columns, waits, and adds the scaled result to its float32 sums, while
// another warpgroup has the tensor cores. With token slabs a thread needs two scales for that, and
// with weight slabs one for every two sums; so the first suit large batches, and the second, which
// pad only to 8 tokens, small ones.
#pragma once

#include "cuda/sm90/scales.cuh"

namespace blockscale::gpu::sm90 {

// Token slabs alternate between the warpgroups, so that a short tile can skip its last ones.
template <class C>
__device__ __forceinline__ int first_token_of_warp(Consumer me, int slab) {
  return slab * C::kGroups * slab::kRows + me.warp * 16;
}

template <int kCount>
__device__ __forceinline__ void start_box(uint64_t a_descriptor, uint64_t b_descriptor,
                                          float (&part)[kCount]) {
  wgmma_fence();
  BS_UNROLL
  for (int byte = 0; byte < shared_tile::kRowBytes; byte += kStepBytes)
    wgmma_e4m3(part, a_descriptor + byte / 16, b_descriptor + byte / 16, byte > 0);
  wgmma_commit();
}

template <class C>
__device__ __forceinline__ void multiply_weight_slabs(SharedStorage<C>& shared, Consumer me,
                                                      int slot, ScaleReader<C>& scales,
                                                      typename C::Sums& sums) {
  static_assert(C::kSlabs == 1);
  BS_UNROLL
  for (int box = 0; box < C::kStageBoxes; ++box) {
    typename C::Sums part;
    start_box(describe(shared.weights, slot, box * C::kRows + me.group * slab::kRows),
              describe(shared.x, slot, box * C::kTokens), part[0]);
    const float* token_scales = scales.next();
    wgmma_wait<0>();
    pin(part[0]);
    if (box + 1 == C::kStageBoxes) release_stage(shared, slot);
    add_scaled<C>(part, token_scales, sums);
  }
}

template <int kUsedSlabs, class C>
__device__ __forceinline__ void multiply_token_slabs(SharedStorage<C>& shared, Consumer me,
                                                     int slot, ScaleReader<C>& scales,
                                                     typename C::Sums& sums) {
  static_assert(C::kStageBoxes == 1);
  const float* token_scales = nullptr;
  BS_UNROLL
  for (int s = 0; s < kUsedSlabs; ++s) {
    float part[C::kWidth / 2];
    start_box(describe(shared.x, slot, (s * C::kGroups + me.group) * slab::kRows),
              describe(shared.weights, slot, 0), part);
    if (s == 0) token_scales = scales.next();
    const float2 mine = *reinterpret_cast<const float2*>(
        &token_scales[first_token_of_warp<C>(me, s) + lane_index() / 4 * 2]);
    wgmma_wait<0>();
    pin(part);
    if (s + 1 == kUsedSlabs) release_stage(shared, slot);
    BS_UNROLL
    for (int i = 0; i < C::kWidth / 2; ++i)
      sums[s][i] = fmaf(part[i], i % 4 < 2 ? mine.x : mine.y, sums[s][i]);
    pin(sums[s]);
  }
}

template <class C>
__device__ __forceinline__ void multiply_fp8(SharedStorage<C>& shared, Consumer me, int tokens,
                                             int stages, RingPosition<C::kStages>& position,
                                             ScaleReader<C>& scales, typename C::Sums& sums) {
  const auto for_each_stage = [&](auto multiply) {
    int stage = 0;
#pragma unroll 1
    do {
      shared.stage_ring.wait_until_full(position);
      multiply(position.slot);
      position.advance();
    } while (++stage < stages);
  };
  if constexpr (!C::kHasTokenSlabs) {
    for_each_stage([&](int slot) { multiply_weight_slabs(shared, me, slot, scales, sums); });
  } else if (C::kSlabs == 1 || __any_sync(~0U, tokens <= (C::kGroups + me.group) * slab::kRows)) {
    for_each_stage([&](int slot) { multiply_token_slabs<1>(shared, me, slot, scales, sums); });
  } else {
    for_each_stage(
        [&](int slot) { multiply_token_slabs<C::kSlabs>(shared, me, slot, scales, sums); });
  }
}

}  // namespace blockscale::gpu::sm90
