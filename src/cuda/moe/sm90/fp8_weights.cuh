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

// A lone warp takes microseconds over a few hundred instructions, and a piece of work with a short
// K lasts no longer. So the slabs are filled side by side.
template <class C>
class ScaleFiller {
 public:
  __device__ ScaleFiller(const Fp8ExpertWeights& weights, const ExpertWork& work)
      : weights_(weights),
        expert_(work.tile.expert),
        first_pair_(work.first_slab * slab::kRowPairs) {}

  // Lanes share a slab, and take its blocks in turns. Those beyond K repeat the last.
  __device__ void fill_block_scales(int blocks, ExpertSlot<C>& slot) const {
    constexpr int kLanes = kWarpThreads / C::kWarpgroups;
    constexpr int kBatch = 4;  // blocks whose loads are in flight together
    const Fp8View& view = weights_.first;
    const int slab = lane_index() / kLanes;
    const int last = (static_cast<int>(view.columns) - 1) / plan::kExpertBlockK;
    const auto start = [&](int r) {
      return expert_ * weights_.steps.scales +
             row_of(slab * slab::kRowPairs, r) / plan::kExpertBlockK * view.scale_row_stride;
    };
    const int64_t starts[2] = {start(0), start(1)};
#pragma unroll 1
    for (int first = lane_index() % kLanes; first < blocks; first += kBatch * kLanes) {
      uint32_t bits[kBatch][2];
      BS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kLanes >= blocks) break;
        const int64_t offset = smaller(first + i * kLanes, last) * view.scale_column_stride;
        BS_UNROLL
        for (int r = 0; r < 2; ++r)
          bits[i][r] = load_scale_bits(view.scale_type, view.scales, starts[r] + offset);
      }
      BS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kLanes >= blocks) break;
        slot.weight_scales[slab][first + i * kLanes] = {
            scale_to_float(view.scale_type, bits[i][0]),
            scale_to_float(view.scale_type, bits[i][1])};
      }
    }
  }

  // Lane l takes pair l of each slab.
  __device__ void fill_factors(ExpertSlot<C>& slot) const {
    auto* factors = reinterpret_cast<float2*>(slot.factors) + lane_index();
    const RowScales scales =
        advanced(weights_.first.global_scale, expert_ * weights_.steps.global_scale);
    float2 values[C::kWarpgroups];
    BS_UNROLL
    for (int s = 0; s < C::kWarpgroups; ++s) {
      const int pair = s * slab::kRowPairs + lane_index();
      values[s] = scales.data == nullptr
                      ? float2{1, 1}
                      : float2{load(scales, row_of(pair, 0)), load(scales, row_of(pair, 1))};
    }
    BS_UNROLL
    for (int s = 0; s < C::kWarpgroups; ++s) factors[s * slab::kRowPairs] = values[s];
  }

 private:
  // `pair` counts from the work's first. Those beyond the weight repeat its last.
  __device__ uint32_t row_of(int pair, int r) const {
    const int pairs = static_cast<int>(weights_.first.rows) >> 1;
    return static_cast<uint32_t>(
        gate_up_row(weights_.order, pairs, smaller(first_pair_ + pair, pairs - 1), r));
  }

  const Fp8ExpertWeights& weights_;
  int expert_;
  int first_pair_;
};

template <class C>
__device__ __forceinline__ void run_scale_loader(const ExpertParams& params,
                                                 ExpertStorage<C>& shared) {
  ExpertWalk<C> walk(params);
  params.is_sorted_early ? join_prior_kernel() : wait_for_prior_kernel();
  walk.start();
  for (RingPosition<kExpertQueueSlots> entry;; entry.advance()) {
    const ExpertWork work = walk.next();
    shared.queue.sleep_until_empty(entry);
    if (work.tile.rows > 0) {
      const ScaleFiller<C> filler(params.fp8, work);
      filler.fill_block_scales(walk.schedule.stages << walk.schedule.split_shift,
                               shared.slots[entry.slot]);
      filler.fill_factors(shared.slots[entry.slot]);
    }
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
