// The main loop for FP8 weights. Both operands stay in shared memory.
//
// A warpgroup multiplies 128 columns, waits, and adds the scaled result to its float32 sums, while
// another warpgroup has the tensor cores. With token slabs a thread needs two scales for that, and
// with weight slabs one for every two sums; so the first suit large batches, and the second, which
// pad only to 8 tokens, small ones.
#pragma once

#include "cuda/gemm/sm90/scales.cuh"
#include "cuda/sm90/turns.cuh"

namespace blockscale::gpu::sm90 {

template <int kCount>
__device__ __forceinline__ void start_box(uint64_t a_descriptor, uint64_t b_descriptor,
                                          float (&product)[kCount]) {
  wgmma_fence();
  BS_UNROLL
  for (int byte = 0; byte < shared_tile::kRowBytes; byte += kStepBytes)
    wgmma_e4m3(product, a_descriptor + byte / 16, b_descriptor + byte / 16, byte > 0);
  wgmma_commit();
}

// A stage is kParts products. For each, start(slot, part) begins it, fetch(part) runs meanwhile,
// and add(part) takes the result. The tensor cores idle for whatever else lies between two
// products, so all branches come while one runs.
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
    // To wait here would hold up the release of this slot.
    const bool is_full = shared.stage_ring.is_full(position);
    wgmma_wait<0>();
    release_stage(shared, slot);
    add(kParts - 1);
    if (!is_full) shared.stage_ring.wait_until_full(position);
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
        start_box(describe(shared.weights, slot, box * C::kRows + me.warpgroup * slab::kRows),
                  describe(shared.x, slot, box * C::kTokens), product[0]);
      },
      [&](int) { token_scales = scales.next(); },
      [&](int) {
        pin(product[0]);
        add_scaled<C>(product, token_scales, sums);
        pin(sums[0]);
      });
}

// Tiles of two slabs a warpgroup gain nothing from turns.
template <class C>
using TokenSlabTurns = Turns<C::kSlabs == 1 ? C::kWarpgroups : 1>;

template <class C>
__device__ __forceinline__ void multiply_token_slabs(SharedStorage<C>& shared, Consumer me,
                                                     const TokenSlabTurns<C>& turns, int first_row,
                                                     int stages, RingPosition<C::kStages>& position,
                                                     ScaleReader<C>& scales,
                                                     typename C::Sums& sums) {
  static_assert(C::kStageBoxes == 1);
  struct alignas(2 * sizeof(TokenScales<C>)) Pair {
    TokenScales<C> tokens[2];
  };
  float product[C::kWidth / 2];
  const Pair* pairs = nullptr;
  Pair mine = {};
  // A slab of 192 rows has parts of two blocks of scales, and its middle third may be in either.
  const bool has_thirds = C::kWidth == 192;
  const bool is_middle_second = has_thirds && first_row % 128 != 0;
  run_stages<C::kSlabs>(
      shared, stages, position,
      [&](int slot, int s) {
        turns.take();
        start_box(describe(shared.x, slot, first_token_of<C>(me.warpgroup * 4, s)),
                  describe(shared.weights, slot, first_row_of<C>(s)), product);
        turns.pass();
      },
      [&](int s) {
        if (s == 0) pairs = reinterpret_cast<const Pair*>(scales.next()) + lane_index() / 4;
        if (s == 0 || C::kRowBlocks == 1) mine = pairs[first_token_of<C>(me.warp, s) / 2];
      },
      [&](int s) {
        pin(product);
        BS_UNROLL
        for (int i = 0; i < C::kWidth / 2; ++i) {
          const auto& of = mine.tokens[i / 2 % 2].of;
          const bool is_second = has_thirds ? i >= 64 || (i >= 32 && is_middle_second) : s == 1;
          sums[s][i] = fmaf(product[i], is_second ? of[C::kRowBlocks - 1] : of[0], sums[s][i]);
        }
        pin(sums[s]);
      });
}

}  // namespace blockscale::gpu::sm90
