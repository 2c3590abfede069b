// The main loops for an FP8 x and FP8 weights in any blocks but 128 x 128.
//
// Blocks of 32 columns leave the tensor cores one instruction between two scales. Their products
// are first added under the rows' scales alone, which takes one instruction a sum. Only then, for
// each scale of x, comes the token's.
#pragma once

#include "cuda/gemm/sm90/multiply_fp8.cuh"
#include "cuda/gemm/sm90/row_scales.cuh"

namespace blockscale::gpu::sm90 {

// For a count from 0 to 3 that unrolling makes a constant.
__device__ __forceinline__ void wgmma_wait_for(int pending) {
  if (pending == 0) wgmma_wait<0>();
  if (pending == 1) wgmma_wait<1>();
  if (pending == 2) wgmma_wait<2>();
  if (pending == 3) wgmma_wait<3>();
}

template <class C>
__device__ __forceinline__ uint64_t describe_slab(SharedStorage<C>& shared, Consumer me, int slot,
                                                  int box) {
  return describe(shared.weights, slot, box * C::kRows + me.warpgroup * slab::kRows);
}

// Both sides have a scale for 128 columns.
template <class C>
__device__ __forceinline__ void multiply_row_scaled(SharedStorage<C>& shared, Consumer me,
                                                    int stages, RingPosition<C::kStages>& position,
                                                    ScaleReader<C>& scales,
                                                    const RowScaleSource& source,
                                                    typename C::Sums& sums) {
  RowScaleReader<1> rows(source);
  typename C::Sums product;
  const float* token_scales = nullptr;
  float2 row_scales = {};
  run_stages<C::kStageBoxes>(
      shared, stages, position,
      [&](int slot, int box) {
        start_box(describe_slab(shared, me, slot, box), describe(shared.x, slot, box * C::kTokens),
                  product[0]);
      },
      [&](int) {
        token_scales = scales.next();
        rows.next_box();
        row_scales = rows.of_block(0);
      },
      [&](int) {
        pin(product[0]);
        add_scaled<C>(product, token_scales, sums, row_scales);
        pin(sums[0]);
      });
}

// Either side has a scale for 32 columns. A product takes the tensor cores less time than its sums
// take to add, so the next ones are under way meanwhile. None is in flight between two stages.
template <bool kIsXFine, class C>
__device__ __forceinline__ void multiply_fine(SharedStorage<C>& shared, Consumer me, int stages,
                                              RingPosition<C::kStages>& position,
                                              ScaleReader<C>& scales, const RowScaleSource& source,
                                              typename C::Sums& sums) {
  constexpr int kInFlight = C::kWidth <= 64 ? 4 : 2;
  constexpr int kBlocks = 4 * C::kStageBoxes;
  RowScaleReader<4, !kIsXFine> rows(source);
  typename C::Sums products[kInFlight];
  typename C::Sums box_sums;
  const auto start = [&](int block) {
    const int offset = block % 4 * kStepBytes / 16;
    wgmma_fence();
    wgmma_e4m3(products[block % kInFlight][0],
               describe_slab(shared, me, position.slot, block / 4) + offset,
               describe(shared.x, position.slot, block / 4 * C::kTokens) + offset, false);
    wgmma_commit();
  };
#pragma unroll 1
  do {
    shared.stage_ring.wait_until_full(position);
    BS_UNROLL
    for (int block = 0; block < kInFlight; ++block) start(block);
    const float* token_scales = nullptr;
    BS_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      if (block % 4 == 0) rows.next_box();
      if (kIsXFine || block % 4 == 0) token_scales = scales.next();
      const float2 row_scales = rows.of_block(block % 4);
      wgmma_wait_for(smaller(kInFlight, kBlocks - block) - 1);
      if (block + 1 == kBlocks) release_stage(shared, position.slot);
      auto& product = products[block % kInFlight];
      pin(product[0]);
      if constexpr (kIsXFine) {
        add_scaled<C>(product, token_scales, sums, row_scales);
      } else {
        BS_UNROLL
        for (int i = 0; i < C::kWidth / 2; ++i) {
          box_sums[0][i] = block % 4 == 0
                               ? product[0][i] * of_sum(row_scales, i)
                               : fmaf(product[0][i], of_sum(row_scales, i), box_sums[0][i]);
        }
      }
      pin(kIsXFine ? sums[0] : box_sums[0]);
      if (block + kInFlight < kBlocks) start(block + kInFlight);
      if (kIsXFine || block % 4 != 3) continue;
      rows.has_units() ? add_scaled<C>(box_sums, token_scales, sums, rows.unit())
                       : add_scaled<C>(box_sums, token_scales, sums);
      pin(sums[0]);
    }
    position.advance();
  } while (--stages > 0);
}

}  // namespace blockscale::gpu::sm90
