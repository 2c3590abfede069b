// What the expert kernel does otherwise for FP8 weights, which lie in memory as they came.
//
// TMA pairs their rows as a packed slab does, and wgmma reads them from shared memory. A third
// loader warp puts all scales of a piece of work into its slot of the queue. A slab's first rows of
// pairs share one scale for each block of K, and so do its second rows.
#pragma once

#include "core/stacks.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/moe/sm90/walk.cuh"
#include "cuda/sm90/token_scales.cuh"

namespace blockscale::gpu::sm90 {

// Lane w copies for warpgroup w.
template <class C>
__device__ __forceinline__ void load_fp8_weights(const Fp8ExpertWeights& weights,
                                                 ExpertStorage<C>& shared,
                                                 const plan::ExpertSchedule& schedule,
                                                 const ExpertWork& work, int slabs,
                                                 StagePosition& position) {
  constexpr int kBoxBytes = sizeof(typename C::StageWeights);
  const int boxes = slabs << schedule.split_shift;
  const int slab = work.first_slab + (lane_index() >> schedule.split_shift);
  int corner[5] = {(lane_index() & (schedule.split() - 1)) * plan::kExpertBlockK, 0, 0,
                   slab * (slab::kRowPairs / 8), weights.steps.data == 0 ? 0 : work.tile.expert};
  uint8_t* first_target = shared.ring + schedule.weight_offset + lane_index() * kBoxBytes;
  // Broad results would push marked rows out of the L2 before their second line is used.
  const bool streams = C::kIsNarrow && work.tile.siblings == 0;
  const uint64_t policy = l2_policy(streams ? Eviction::kFirst : Eviction::kNormal);
#pragma unroll 1
  for (int stage = 0; stage < schedule.stages; ++stage) {
    uint64_t* full = &shared.stage_ring.full[position.slot];
    shared.stage_ring.wait_until_empty(position);
    if (lane_index() < boxes)
      load_box(first_target + position.slot * schedule.stage_bytes, weights.map, corner, full,
               policy);
    __syncwarp();
    if (lane_index() == 0) arrive_expecting(full, boxes * kBoxBytes);
    corner[0] += plan::kExpertBlockK << schedule.split_shift;
    position.advance(schedule.slots);
  }
}

// Lane l takes pair l, and blocks l and l + 32. Those beyond the weight repeat its last.
template <class C>
__device__ __forceinline__ void fill_scales(const Fp8ExpertWeights& weights, const ExpertWork& work,
                                            int slabs, ExpertSlot<C>& slot) {
  constexpr int kRounds = plan::kMostFp8ExpertBlocks / kWarpThreads;
  const Fp8View view = matrix_at(weights.first, weights.steps, work.tile.expert);
  const int pairs = static_cast<int>(view.rows) / 2;
  const auto row_of = [&](int s, int pair, int r) {
    return gate_up_row(weights.order, pairs,
                       smaller((work.first_slab + s) * slab::kRowPairs + pair, pairs - 1), r);
  };
  constexpr int kBatch = 2;  // slabs whose loads are in flight together
#pragma unroll 1
  for (int first = 0; first < slabs; first += kBatch) {
    float factors[kBatch][2];
    uint32_t bits[kBatch][kRounds][2];
    BS_UNROLL
    for (int i = 0; i < 2 * kBatch; ++i) {
      factors[i / 2][i % 2] = load(view.global_scale, row_of(first + i / 2, lane_index(), i % 2));
      const int64_t scale_row = scale_row_of(view, row_of(first + i / 2, 0, i % 2));
      BS_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const int column = (round * kWarpThreads + lane_index()) * plan::kExpertBlockK;
        bits[i / 2][round][i % 2] =
            load_scale_bits(view, scale_row, smaller(column, static_cast<int>(view.columns) - 1));
      }
    }
    BS_UNROLL
    for (int s = 0; s < kBatch; ++s) {
      reinterpret_cast<float2*>(slot.factors)[(first + s) * slab::kRowPairs + lane_index()] = {
          factors[s][0], factors[s][1]};
      BS_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        slot.weight_scales[first + s][round * kWarpThreads + lane_index()] = {
            scale_to_float(view.scale_type, bits[s][round][0]),
            scale_to_float(view.scale_type, bits[s][round][1])};
      }
    }
  }
}

template <class C>
__device__ __forceinline__ void run_scale_loader(const ExpertParams& params,
                                                 ExpertStorage<C>& shared) {
  ExpertWalk<C> walk(params);
  params.is_sorted_early ? join_prior_kernel() : wait_for_prior_kernel();
  walk.start();
  for (RingPosition<kExpertQueueSlots> entry;; entry.advance()) {
    const ExpertWork work = walk.next();
    shared.queue.sleep_until_empty(entry);
    fill_scales(params.fp8, work, work.tile.rows > 0 ? walk.slabs_of(work) : 0,
                shared.slots[entry.slot]);
    shared.queue.mark_full(entry);
    if (work.tile.rows == 0) break;
  }
}

// `weight_scales` are those of the warpgroup's slab.
template <class L, class Stages>
__device__ __forceinline__ void multiply_fp8_rows(Stages& stages, int count,
                                                  const float2* weight_scales,
                                                  typename L::Sums& sums) {
  typename L::Sums part = {};
  weight_scales += stages.part();
#pragma unroll 1
  do {
    const float* token_scales = L::kHasBlockScales ? stages.scales() : nullptr;
    const uint64_t weights = stages.fp8_weights();
    const uint64_t x = stages.x();
    const int slot = stages.slot();
    stages.wait();
    stages.turns.take();
    wgmma_fence();
    BS_UNROLL
    for (int byte = 0; byte < shared_tile::kRowBytes; byte += kStepBytes)
      wgmma_e4m3(part[0], weights + byte / 16, x + byte / 16, byte > 0);
    wgmma_commit();
    stages.turns.pass();
    const float2 rows = *weight_scales;
    weight_scales += stages.split();
    stages.advance();
    wgmma_wait<0>();
    stages.release(slot);
    pin(part[0]);
    if constexpr (L::kHasBlockScales) {
      add_scaled<L>(part, token_scales, sums, rows);
    } else {
      BS_UNROLL
      for (int i = 0; i < L::kWidth / 2; ++i)
        sums[0][i] = fmaf(part[0][i], of_sum(rows, i), sums[0][i]);
    }
    pin(sums[0]);
  } while (--count > 0);
}

}  // namespace blockscale::gpu::sm90
