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

// A stage is kParts products. For each, start(slot, part) begins it, fetch(part) runs meanwhile,
// and add(part) takes the result. The tensor cores idle for whatever else lies between one product
// and the next, so all branches come while one runs.
template <int kParts, class C, class Start, class Fetch, class Add>
__device__ __forceinline__ void run_stages(SharedStorage<C>& shared, int stages,
                                           RingPosition<C::kStages>& position, Start start,
                                           Fetch fetch, Add add) {
  shared.stage_ring.wait_until_full(position);
  start(position.slot, 0);
  int slot = 0;
#pragma unroll 1
  while (true) {
    slot = position.slot;
    BS_UNROLL
    for (int part = 0; part + 1 < kParts; ++part) {
      fetch(part);
      wgmma_wait<0>();
      add(part);
      start(slot, part + 1);
    }
    fetch(kParts - 1);
    position.advance();
    if (--stages == 0) break;
    shared.stage_ring.wait_until_full(position);
    wgmma_wait<0>();
    release_stage(shared, slot);
    add(kParts - 1);
    start(position.slot, 0);
  }
  wgmma_wait<0>();
  release_stage(shared, slot);
  add(kParts - 1);
}

template <class C>
__device__ __forceinline__ void multiply_weight_slabs(SharedStorage<C>& shared, Consumer me,
                                                      int stages,
                                                      RingPosition<C::kStages>& position,
                                                      ScaleReader<C>& scales,
                                                      typename C::Sums& sums) {
  static_assert(C::kSlabs == 1);
  typename C::Sums product;
  const float* token_scales = nullptr;
  run_stages<C::kStageBoxes>(
      shared, stages, position,
      [&](int slot, int box) {
        start_box(describe(shared.weights, slot, box * C::kRows + me.group * slab::kRows),
                  describe(shared.x, slot, box * C::kTokens), product[0]);
      },
      [&](int) { token_scales = scales.next(); },
      [&](int) {
        pin(product[0]);
        add_scaled<C>(product, token_scales, sums);
        pin(sums[0]);
      });
}

template <int kUsedSlabs, class C>
__device__ __forceinline__ void multiply_token_slabs(SharedStorage<C>& shared, Consumer me,
                                                     int stages, RingPosition<C::kStages>& position,
                                                     ScaleReader<C>& scales,
                                                     typename C::Sums& sums) {
  static_assert(C::kStageBoxes == 1);
  float product[C::kWidth / 2];
  const float* token_scales = nullptr;
  float2 mine = {};
  run_stages<kUsedSlabs>(
      shared, stages, position,
      [&](int slot, int s) {
        start_box(describe(shared.x, slot, (s * C::kGroups + me.group) * slab::kRows),
                  describe(shared.weights, slot, 0), product);
      },
      [&](int s) {
        if (s == 0) token_scales = scales.next() + lane_index() / 4 * 2;
        mine = *reinterpret_cast<const float2*>(token_scales + first_token_of_warp<C>(me, s));
      },
      [&](int s) {
        pin(product);
        BS_UNROLL
        for (int i = 0; i < C::kWidth / 2; ++i)
          sums[s][i] = fmaf(product[i], i % 4 < 2 ? mine.x : mine.y, sums[s][i]);
        pin(sums[s]);
      });
}

template <class C>
__device__ __forceinline__ void multiply_fp8(SharedStorage<C>& shared, Consumer me, int tokens,
                                             int stages, RingPosition<C::kStages>& position,
                                             ScaleReader<C>& scales, typename C::Sums& sums) {
  if constexpr (!C::kHasTokenSlabs) {
    multiply_weight_slabs(shared, me, stages, position, scales, sums);
  } else if (C::kSlabs == 1 || __any_sync(~0U, tokens <= (C::kGroups + me.group) * slab::kRows)) {
    multiply_token_slabs<1>(shared, me, stages, position, scales, sums);
  } else {
    multiply_token_slabs<C::kSlabs>(shared, me, stages, position, scales, sums);
  }
}

}  // namespace blockscale::gpu::sm90
