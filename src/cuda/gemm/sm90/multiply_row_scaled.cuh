// The main loops for an FP8 x and FP8 weights in any blocks but 128 x 128.
//
// Blocks of 32 columns leave the tensor cores one instruction between two scales. Their products
// are first added under the rows' scales alone, which takes one instruction a sum. Only then, for
// each scale of x, comes the token's.
#pragma once

#include "cuda/gemm/sm90/multiply_fp8.cuh"
#include "cuda/gemm/sm90/row_scales.cuh"

namespace blockscale::gpu::sm90 {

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

// Either side has a scale for 32 columns. Narrow tiles have the registers to multiply a whole box
// at once, and the sums are the same.
template <bool kIsXFine, class C>
__device__ __forceinline__ void multiply_fine(SharedStorage<C>& shared, Consumer me, int stages,
                                              RingPosition<C::kStages>& position,
                                              ScaleReader<C>& scales, const RowScaleSource& source,
                                              typename C::Sums& sums) {
  constexpr int kTogether = C::kWidth <= 64 ? 4 : 1;
  constexpr int kBoxParts = 4 / kTogether;
  RowScaleReader<4, !kIsXFine> rows(source);
  typename C::Sums products[kTogether];
  typename C::Sums box_sums;
  float2 row_scales[kTogether];
  const float* token_scales = nullptr;
  const auto block_of = [](int part, int n) { return part % kBoxParts * kTogether + n; };
  [[maybe_unused]] const auto add_to_box = [&](int block, const auto& product, float2 scales) {
    BS_UNROLL
    for (int i = 0; i < C::kWidth / 2; ++i) {
      box_sums[0][i] = block == 0 ? product[i] * of_sum(scales, i)
                                  : fmaf(product[i], of_sum(scales, i), box_sums[0][i]);
    }
    pin(box_sums[0]);
    if (block < 3) return;
    rows.has_units() ? add_scaled<C>(box_sums, token_scales, sums, rows.unit())
                     : add_scaled<C>(box_sums, token_scales, sums);
    pin(sums[0]);
  };
  run_stages<C::kStageBoxes * kBoxParts>(
      shared, stages, position,
      [&](int slot, int part) {
        const uint64_t weights = describe_slab(shared, me, slot, part / kBoxParts);
        const uint64_t x = describe(shared.x, slot, part / kBoxParts * C::kTokens);
        wgmma_fence();
        BS_UNROLL
        for (int n = 0; n < kTogether; ++n) {
          const int offset = block_of(part, n) * kStepBytes / 16;
          wgmma_e4m3(products[n][0], weights + offset, x + offset, false);
        }
        wgmma_commit();
      },
      [&](int part) {
        if (part % kBoxParts == 0) rows.next_box();
        BS_UNROLL
        for (int n = 0; n < kTogether; ++n) row_scales[n] = rows.of_block(block_of(part, n));
        if (!kIsXFine && (part + 1) % kBoxParts == 0) token_scales = scales.next();
      },
      [&](int part) {
        BS_UNROLL
        for (int n = 0; n < kTogether; ++n) {
          pin(products[n][0]);
          if constexpr (kIsXFine) {
            add_scaled<C>(products[n], scales.next(), sums, row_scales[n]);
            pin(sums[0]);
          } else {
            add_to_box(block_of(part, n), products[n][0], row_scales[n]);
          }
        }
      });
}

}  // namespace blockscale::gpu::sm90
