// The expert kernel's two loader warps. Each finds the block's work for itself.
//
// One copies weights. It need not wait for the prior kernel if that only prepares x. The other
// announces the work and copies x, for which TMA supplies zeros beyond K.
#pragma once

#include <cuda/ptx>

#include "cuda/sm90/expert_config.cuh"
#include "cuda/sm90/scales.cuh"

namespace blockscale::gpu::sm90 {

// Block b takes pieces b, b + blocks, and so on. Those of one tile of rows are consecutive.
template <class C>
class ExpertWalk {
 public:
  // The loads bypass the L1, which may be stale until the prior kernel has ended.
  __device__ explicit ExpertWalk(const ExpertParams& params) : params_(params) {
    const int4 summary = __ldcg(reinterpret_cast<const int4*>(params.summary));
    read_window();
    tiles_ = __shfl_sync(~0U, summary.y, 0);
    schedule = plan::choose_schedule(C::kernel(), params.shape,
                                     {0, tiles_, __shfl_sync(~0U, summary.z, 0)});
  }

  __device__ ExpertWork next() {
    const int tile = index_ / schedule.slab_tiles;
    const int first_slab =
        (index_ - tile * schedule.slab_tiles) * C::kGroups >> schedule.split_shift;
    index_ += gridDim.x;
    if (tile >= tiles_) return {};
    if (tile >= first_ + kWarpThreads) {
      first_ = tile;
      read_window();
    }
    const auto found = [&](int value) { return __shfl_sync(~0U, value, tile - first_); };
    return {{found(mine_.x), found(mine_.y), found(mine_.z), found(mine_.w)}, first_slab};
  }

  __device__ int slabs_of(const ExpertWork& work) const {
    return smaller(C::kGroups >> schedule.split_shift, params_.weight_slabs - work.first_slab);
  }

  plan::ExpertSchedule schedule;

 private:
  // Each lane holds a tile. Reading past the last one stays within the workspace.
  __device__ void read_window() {
    mine_ = __ldcg(reinterpret_cast<const int4*>(params_.tiles + first_ + lane_index()));
  }

  const ExpertParams& params_;
  int index_ = blockIdx.x;
  int tiles_;
  int first_ = 0;
  int4 mine_;
};

// Runs on one thread. A short last stage is filled up with further copies of the slab's last
// units, which meet zeros; what was there before might decode to NaN.
template <class C>
__device__ __forceinline__ void load_weights(const ExpertParams& params, ExpertStorage<C>& shared,
                                             const plan::ExpertSchedule& schedule,
                                             const ExpertWork& work, int slabs,
                                             StagePosition& position) {
  constexpr int kUnitBytes = sizeof(typename C::Unit);
  const int slab_bytes = params.shape.units * kUnitBytes;
  const int piece = sizeof(typename C::StageWeights) << schedule.split_shift;
  const uint8_t* first =
      params.units + work.tile.expert * params.weight_step + int64_t{work.first_slab} * slab_bytes;
  const uint64_t policy = l2_policy(work.tile.siblings == 0 ? Eviction::kFirst : Eviction::kNormal);
#pragma unroll 1
  for (int offset = 0; offset < slab_bytes; offset += piece, position.advance(schedule.slots)) {
    shared.stage_ring.wait_until_empty(position);
    uint64_t* full = &shared.stage_ring.full[position.slot];
    arrive_expecting(full, slabs * piece);
    uint8_t* stage = shared.ring + position.slot * schedule.stage_bytes + schedule.weight_offset;
#pragma unroll 1
    for (int filled = 0, from = offset; filled < piece;) {
      const int bytes = smaller(piece - filled, slab_bytes - from);
#pragma unroll 1
      for (int s = 0; s < slabs; ++s)
        load_bytes(stage + s * piece + filled, first + int64_t{s} * slab_bytes + from, bytes, full,
                   policy);
      filled += bytes;
      from = larger(slab_bytes - (piece - filled), 0);
    }
  }
}

template <class C>
__device__ __forceinline__ void run_weight_loader(const ExpertParams& params,
                                                  ExpertStorage<C>& shared) {
  if (!params.is_sorted_early) wait_for_prior_kernel();
  allow_next_kernel();
  ExpertWalk<C> walk(params);
  StagePosition position;  // of the elected lane, which is always the same
  for (ExpertWork work; (work = walk.next()).tile.rows > 0; __syncwarp()) {
    if (elect_one())
      load_weights(params, shared, walk.schedule, work, walk.slabs_of(work), position);
  }
}

template <class C>
__device__ __forceinline__ void announce(const ExpertParams& params, const ExpertWork& work,
                                         int slabs, ExpertSlot<C>& slot, uint64_t* full) {
  if (params.row_scales != nullptr) {
#pragma unroll 1
    for (int row = lane_index(); row < work.tile.rows; row += kWarpThreads)
      copy_word(&slot.row_scales[row], params.row_scales + work.tile.first_row + row);
    await_words(full);
  }
  __syncwarp();
  if (!elect_one()) return;
  slot.work = work;
  const int factor_bytes = slabs * slab::kRows * sizeof(float);
  const bool has_rows = work.tile.rows > 0;
  arrive_expecting(full, has_rows ? factor_bytes + sizeof(slab::Footer) : 0);
  if (!has_rows) return;
  const int64_t offset = work.tile.expert * params.weight_step;
  const uint64_t policy = l2_policy(Eviction::kNormal);
  load_bytes(&slot.footer, reinterpret_cast<const char*>(params.footer) + offset,
             sizeof(slab::Footer), full, policy);
  if (slabs == 0) return;
  load_bytes(slot.factors,
             reinterpret_cast<const char*>(params.factors + work.first_slab * slab::kRows) + offset,
             factor_bytes, full, policy);
}

// Consumers read a stage's scales after they have released it, so there are two copies in turn.
__device__ __forceinline__ int scale_offset(const plan::ExpertSchedule& schedule, int part,
                                            uint32_t phase) {
  return (schedule.x_bytes << schedule.split_shift) + (2 * part + phase) * schedule.scale_bytes;
}

template <class C>
__device__ __forceinline__ void load_x(const ExpertParams& params, ExpertStorage<C>& shared,
                                       const plan::ExpertSchedule& schedule, const RowTile& tile,
                                       int first_block, StagePosition position) {
  constexpr int kLongRows = 4 * C::kBoxRows;
  uint64_t* full = &shared.stage_ring.full[position.slot];
  uint8_t* stage = shared.ring + position.slot * schedule.stage_bytes;
  const int split = C::kIsNarrow ? schedule.split() : 1;
  if constexpr (C::kHasBlockScales) {
#pragma unroll 1
    for (int item = lane_index(); item < tile.rows * split; item += kWarpThreads) {
      const int part = item & (split - 1);
      const int row = C::kIsNarrow ? item >> schedule.split_shift : item;
      copy_word(stage + scale_offset(schedule, part, position.phase) + scale_place<C>(row) * 4,
                params.block_scales + (tile.first_row + row) * params.scale_blocks +
                    smaller(first_block + part, params.scale_blocks - 1));
    }
    await_words(full);
    __syncwarp();
  }
  if (!elect_one()) return;
  const int rows = round_up(tile.rows, C::kBoxRows);
  arrive_expecting(full, rows * C::kBlockRowBytes * split);
#pragma unroll 1
  for (int part = 0; part < split; ++part) {
#pragma unroll 1
    for (int row = 0; row < rows;) {
      const bool is_long = rows - row >= kLongRows;
      const int corner[4] = {0, tile.first_row + row, (first_block + part) * C::kBlockBoxes, 0};
      cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global,
                                      stage + part * schedule.x_bytes + row * C::kBlockRowBytes,
                                      is_long ? &params.long_boxes : &params.short_boxes, corner,
                                      full);
      row += is_long ? kLongRows : C::kBoxRows;
    }
  }
}

template <class C>
__device__ __forceinline__ void run_x_loader(const ExpertParams& params, ExpertStorage<C>& shared) {
  if (!params.is_sorted_early) wait_for_prior_kernel();
  ExpertWalk<C> walk(params);
  const plan::ExpertSchedule& schedule = walk.schedule;
  if (lane_index() == 0) shared.schedule = schedule;
  StagePosition position;
  for (RingPosition<kQueueSlots> entry;; entry.advance()) {
    const ExpertWork work = walk.next();
    wait_for_prior_kernel();
    shared.queue.wait_until_empty(entry);
    announce(params, work, walk.slabs_of(work), shared.slots[entry.slot],
             &shared.queue.full[entry.slot]);
    if (work.tile.rows == 0) break;
#pragma unroll 1
    for (int stage = 0; stage < schedule.stages; ++stage, position.advance(schedule.slots)) {
      __syncwarp();
      shared.stage_ring.wait_until_empty(position);
      load_x(params, shared, schedule, work.tile, stage << schedule.split_shift, position);
    }
    __syncwarp();
  }
}

}  // namespace blockscale::gpu::sm90
