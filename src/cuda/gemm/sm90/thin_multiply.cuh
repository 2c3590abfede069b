// The thin kernel's main loop.
#pragma once

#include "cuda/gemm/sm90/thin_block.cuh"

namespace blockscale::gpu::sm90 {

// A stage's product, from its start on the tensor cores until it joins the sums.
//
// A thread's sums[4 j + 2 r + t] is for row lane / 4 + 8 r of its warp, and token 8 j + lane % 4 *
// 2 + t. Tensor cores truncate what they add to, so float32 takes over after each box.
template <int kWidth, bool kIsFp8>
class StageProduct {
 public:
  __device__ __forceinline__ void start(const ThinBlock& block, int slab, int stage, int slot) {
    const uint64_t weights =
        shared_tile::descriptor(shared_address(block.slots), slot * (ThinPlan::kStageBytes / 16));
    const uint64_t x = shared_tile::descriptor(shared_address(block.x),
                                               stage * (2 * kWidth * shared_tile::kRowBytes / 16));
    wgmma_fence();
    BS_UNROLL
    for (int i = 0; i < 2 * shared_tile::kRowBytes / kStepBytes; ++i) {
      const int box = i % 2;
      const int byte = i / 2 * kStepBytes;
      const uint64_t a = weights + (box * ThinBlock::kBoxBytes + byte) / 16;
      const uint64_t b = x + (box * kWidth * shared_tile::kRowBytes + byte) / 16;
      kIsFp8 ? wgmma_e4m3(parts_[box], a, b, byte > 0) : wgmma_bf16(parts_[box], a, b, byte > 0);
    }
    wgmma_commit();
    BS_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
      const int box = i / (kWidth / 4);
      const int n = i % (kWidth / 4);
      const int token = n / 2 * 8 + lane_index() % 4 * 2 + n % 2;
      scales_[box][n] = !kIsFp8 ? 1
                                : block.header->x_scales[(2 * stage + box) * kWidth + token] *
                                      block.header->weight_scales[slab][2 * stage + box];
    }
  }

  // After the wait for wgmma.
  __device__ __forceinline__ void finish(const ThinBlock& block, int slot,
                                         float (&sums)[kWidth / 2]) {
    if (lane_index() == 0) cuda::ptx::mbarrier_arrive(&block.header->ring.empty[slot]);
    BS_UNROLL
    for (int box = 0; box < 2; ++box) {
      pin(parts_[box]);
      BS_UNROLL
      for (int i = 0; i < kWidth / 2; ++i)
        sums[i] = fmaf(parts_[box][i], scales_[box][i / 4 * 2 + i % 2], sums[i]);
    }
  }

 private:
  float parts_[2][kWidth / 2];
  float scales_[2][kWidth / 4];
};

// Two stages at a time hide the tensor cores' latency, but free their slots later. That pays only
// if the ring was filled early.
template <int kWidth, bool kIsFp8>
__device__ __forceinline__ void multiply_slab(const ThinParams& params, const ThinBlock& block,
                                              int slab, ThinPosition& position,
                                              float (&sums)[kWidth / 2]) {
  auto& ring = block.header->ring;
  const auto start = [&](StageProduct<kWidth, kIsFp8>& product, int stage) {
    const int slot = position.slot;
    ring.wait_until_full(position);
    product.start(block, slab, stage, slot);
    position.advance(params.plan.slots);
    return slot;
  };
  int stage = 0;
#pragma unroll 1
  for (; params.constant_weights && stage + 1 < block.stages; stage += 2) {
    StageProduct<kWidth, kIsFp8> first;
    StageProduct<kWidth, kIsFp8> second;
    const int first_slot = start(first, stage);
    const int second_slot = start(second, stage + 1);
    wgmma_wait<1>();
    first.finish(block, first_slot, sums);
    wgmma_wait<0>();
    second.finish(block, second_slot, sums);
  }
#pragma unroll 1
  for (; stage < block.stages; ++stage) {
    StageProduct<kWidth, kIsFp8> product;
    const int slot = start(product, stage);
    wgmma_wait<0>();
    product.finish(block, slot, sums);
  }
}

}  // namespace blockscale::gpu::sm90
