// The expert kernel's two loader warps. Each lane prepares one of a stage's copies.
//
// One warp copies weights. It need not wait for the prior kernel if that only prepares x. The other
// announces the work and copies x, for which TMA supplies zeros beyond K.
#pragma once

#include <cuda/ptx>

#include "cuda/device/elementwise.cuh"
#include "cuda/moe/sm90/fp8_weights.cuh"
#include "cuda/moe/sm90/walk.cuh"
#include "cuda/sm90/token_scales.cuh"

namespace blockscale::gpu::sm90 {

template <class C>
__device__ __forceinline__ void load_weights(const ExpertWeights& weights, ExpertStorage<C>& shared,
                                             const plan::ExpertSchedule& schedule,
                                             const ExpertWork& work, int slabs,
                                             StagePosition& position) {
  const int piece = sizeof(typename C::StageWeights) << schedule.split_shift;
  const uint8_t* source = weights.units + work.tile.expert * weights.step +
                          int64_t{work.first_slab + lane_index()} * weights.slab_bytes;
  uint8_t* first_target = shared.ring + schedule.weight_offset + lane_index() * piece;
  const uint64_t policy = l2_policy(work.tile.siblings == 0 ? Eviction::kFirst : Eviction::kNormal);
#pragma unroll 1
  for (int left = weights.slab_bytes; left > 0; left -= piece, source += piece) {
    uint64_t* full = &shared.stage_ring.full[position.slot];
    uint8_t* target = first_target + position.slot * schedule.stage_bytes;
    shared.stage_ring.wait_until_empty(position);
    if (lane_index() < slabs) {
      load_bytes(target, source, smaller(piece, left), full, policy);
      // The slab's last units also fill up a short stage. They meet zeros, but what was there
      // before might decode to NaN.
#pragma unroll 1
      for (int filled = left; filled < piece; filled += weights.slab_bytes) {
        const int bytes = smaller(piece - filled, weights.slab_bytes);
        load_bytes(target + filled, source + left - bytes, bytes, full, policy);
      }
    }
    __syncwarp();
    if (lane_index() == 0) arrive_expecting(full, slabs * piece);
    position.advance(schedule.slots);
  }
}

template <class C>
__device__ __forceinline__ void run_weight_loader(const ExpertParams& params,
                                                  ExpertStorage<C>& shared) {
  ExpertWalk<C> walk(params);
  if (!params.is_sorted_early) begin_kernel();
  walk.start();
  StagePosition position;
  for (ExpertWork work; (work = walk.next()).tile.rows > 0;) {
    if constexpr (C::kHasFp8Weights) {
      load_fp8_weights(params.fp8, shared, walk.schedule, work, walk.slabs_of(work), position);
    } else {
      load_weights(params.weights, shared, walk.schedule, work, walk.slabs_of(work), position);
    }
  }
}

template <class C>
__device__ __forceinline__ void announce(const ExpertParams& params, const ExpertWork& work,
                                         int slabs, ExpertSlot<C>& slot, uint64_t* full) {
  const ExpertWeights& weights = params.weights;
  const RowTile& tile = work.tile;
  if (params.row_scales != nullptr) {
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += kWarpThreads)
      copy_word(&slot.row_scales[row], params.row_scales + tile.first_row + row);
  }
  arrive_after_words(full);
  // Lane 0 copies the footer, and lane 1 the factors.
  const bool has_both = !C::kHasFp8Weights && tile.rows > 0;
  const int footer_bytes = has_both ? sizeof(slab::Footer) : 0;
  const int factor_bytes = has_both ? slabs * kSlabFactorBytes : 0;
  const bool is_first = lane_index() == 0;
  const int bytes = is_first ? footer_bytes : factor_bytes;
  const char* source =
      is_first ? weights.footer : weights.factors + work.first_slab * kSlabFactorBytes;
  if (lane_index() < 2 && bytes > 0) {
    load_bytes(is_first ? static_cast<void*>(&slot.footer) : slot.factors,
               source + tile.expert * weights.step, bytes, full, l2_policy(Eviction::kNormal));
  }
  __syncwarp();
  if (!is_first) return;
  slot.work = work;
  slot.out = params.out + tile.expert * params.out_step + tile.first_row * params.out_stride;
  arrive_expecting(full, footer_bytes + factor_bytes);
}

// Consumers read a stage's scales after they have released it, so there are two copies in turn.
__device__ __forceinline__ int scale_offset(const plan::ExpertSchedule& schedule, int part,
                                            uint32_t phase) {
  return schedule.weight_offset - (2 * part + phase + 1) * schedule.scale_bytes();
}

template <class C>
__device__ __forceinline__ void load_block_scales(const ExpertParams& params,
                                                  const plan::ExpertSchedule& schedule,
                                                  const RowTile& tile, int first_block,
                                                  uint8_t* stage, uint32_t phase) {
  const int part = lane_index() & (schedule.split() - 1);
  const float* source = params.block_scales + smaller(first_block + part, params.scale_blocks - 1);
  auto* target = reinterpret_cast<float*>(stage + scale_offset(schedule, part, phase));
#pragma unroll 1
  for (int row = lane_index() >> schedule.split_shift; row < tile.rows;
       row += kWarpThreads >> schedule.split_shift)
    copy_word(target + scale_place<C>(row), source + (tile.first_row + row) * params.scale_blocks);
}

template <class C>
__device__ __forceinline__ void load_x(const ExpertParams& params, ExpertStorage<C>& shared,
                                       const plan::ExpertSchedule& schedule, const RowTile& tile,
                                       StagePosition& position) {
  const int rows = round_up(tile.rows, C::kRowStep);
  const int row_bytes = C::kBlockRowBytes << schedule.split_shift;
  const int long_boxes = C::kIsNarrow ? 0 : rows / kLongBoxRows;
  const int row =
      lane_index() * C::kRowStep + smaller(lane_index(), long_boxes) * (kLongBoxRows - C::kRowStep);
  const CUtensorMap* map = &params.boxes[lane_index() < long_boxes ? 1 : schedule.split_shift];
#pragma unroll 1
  for (int block = 0; block < schedule.stages << schedule.split_shift; block += schedule.split()) {
    uint64_t* full = &shared.stage_ring.full[position.slot];
    uint8_t* stage = shared.ring + position.slot * schedule.stage_bytes;
    shared.stage_ring.wait_until_empty(position);
    if (row < rows) {
      const int corner[4] = {0, tile.first_row + row, block * C::kBlockBoxes, 0};
      cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global,
                                      stage + row * row_bytes, map, corner, full);
    }
    if constexpr (C::kHasBlockScales) {
      load_block_scales<C>(params, schedule, tile, block, stage, position.phase);
      arrive_after_words(full);
    }
    __syncwarp();
    if (lane_index() == 0) arrive_expecting(full, rows * row_bytes);
    position.advance(schedule.slots);
  }
}

template <class C>
__device__ __forceinline__ void run_x_loader(const ExpertParams& params, ExpertStorage<C>& shared) {
  ExpertWalk<C> walk(params);
  if (!params.is_sorted_early) wait_for_prior_kernel();
  walk.start();
  if (lane_index() == 0) shared.schedule = walk.schedule;
  StagePosition position;
  for (RingPosition<kExpertQueueSlots> entry;; entry.advance()) {
    const ExpertWork work = walk.next();
    shared.queue.wait_until_empty(entry);
    begin_kernel();
    announce(params, work, walk.slabs_of(work), shared.slots[entry.slot],
             &shared.queue.full[entry.slot]);
    if (work.tile.rows == 0) break;
    load_x(params, shared, walk.schedule, work.tile, position);
  }
}

}  // namespace blockscale::gpu::sm90
