// The main loop for FP8 weights and a bfloat16 x. Codes are widened in registers, 32 columns while
// the tensor cores multiply the 32 before. Block scales are applied to the sums, in float32.
#pragma once

#include <cuda_fp8.h>

#include "cuda/device/pairs.cuh"
#include "cuda/gemm/sm90/row_scales.cuh"
#include "cuda/sm90/turns.cuh"

namespace blockscale::gpu::sm90 {

// Two steps of a warpgroup's A operand, as codes or as bfloat16.
struct WidenedBatch {
  uint32_t steps[2][4];

  // `place` is that of the thread's first code in a swizzled box.
  __device__ static WidenedBatch read(const uint8_t* box, int place, int batch) {
    WidenedBatch codes;
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint8_t* step = box + (place ^ (batch * 2 + i / 4) * 16);
      codes.steps[i / 4][i % 4] = *reinterpret_cast<const uint16_t*>(
          step + i % 2 * 8 * shared_tile::kRowBytes + i % 4 / 2 * 8);
    }
    return codes;
  }

  __device__ void widen_from(const WidenedBatch& codes) {
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      const auto pair = static_cast<__nv_fp8x2_storage_t>(codes.steps[i / 4][i % 4]);
      const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
      steps[i / 4][i % 4] = bf16_pair(values.x, values.y);
    }
    pin(steps[0]);
    pin(steps[1]);
  }
};

// The epilogue's barriers come first.
template <class C>
using WidenedTurns = Turns<C::kWidens && C::kWidth >= 128 ? C::kWarpgroups : 1, 1 + C::kWarpgroups>;

// A box has kBlocks scales. With four, the warpgroups leave each other gaps enough without turns.
template <int kBlocks, class C>
__device__ __forceinline__ void multiply_widened(SharedStorage<C>& shared, Consumer me,
                                                 const WidenedTurns<C>& turns, int stages,
                                                 RingPosition<C::kStages>& position,
                                                 const RowScaleSource& source,
                                                 typename C::Sums& sums) {
  constexpr int kBatches = 4 * C::kWeightBoxes;
  const int place = shared_tile::byte_offset(me.warp * 16 + lane_index() / 4, lane_index() % 4 * 2);
  RowScaleReader<kBlocks> rows(source);
  float product[C::kWidth / 2];
  WidenedBatch operands[2];
#pragma unroll 1
  do {
    shared.stage_ring.wait_until_full(position);
    const auto read = [&](int batch) {
      return WidenedBatch::read(shared.weights[position.slot][batch / 4], place, batch % 4);
    };
    operands[0].widen_from(read(0));
    const uint64_t x = describe(shared.x, position.slot, 0);
    BS_UNROLL
    for (int batch = 0; batch < kBatches; ++batch) {
      const bool is_first = kBlocks == 4 || batch % 4 == 0;
      const bool is_last = kBlocks == 4 || batch % 4 == 3;
      const WidenedBatch codes = batch + 1 < kBatches ? read(batch + 1) : WidenedBatch{};
      if (kBlocks == 1 && is_first) turns.take();
      wgmma_fence();
      BS_UNROLL
      for (int step = 0; step < 2; ++step) {
        const int offset =
            batch / 2 * sizeof(typename C::Box) + (batch % 2 * 2 + step) * kStepBytes;
        wgmma_bf16(product, operands[batch % 2].steps[step], x + offset / 16,
                   !is_first || step > 0);
      }
      wgmma_commit();
      if (kBlocks == 1 && is_last) turns.pass();
      if (batch % 4 == 0) rows.next_box();
      const float2 scales = is_last ? rows.of_block(batch % kBlocks) : float2{};
      if (batch + 1 < kBatches) {
        if (!is_first) wgmma_wait<1>();
        operands[1 - batch % 2].widen_from(codes);
      }
      if (!is_last) continue;
      wgmma_wait<0>();
      if (batch + 1 == kBatches) release_stage(shared, position.slot);
      pin(product);
      BS_UNROLL
      for (int i = 0; i < C::kWidth / 2; ++i)
        sums[0][i] = fmaf(product[i], of_sum(scales, i), sums[0][i]);
      pin(sums[0]);
    }
    position.advance();
  } while (--stages > 0);
}

}  // namespace blockscale::gpu::sm90
