// The Hopper GEMM's loader warp. It finds the block's tiles, announces each in the queue, and fills
// the stages with TMA.
//
// TMA supplies zeros beyond the edges of both operands, so the main loops know no edges. That is
// slow, though, so only the schedule's tile_tokens are loaded. The other tokens' sums come from
// stale memory, as those beyond a group's end come from the next group; neither is ever stored.
#pragma once

#include <cuda/ptx>

#include "cuda/gemm/sm90/config.cuh"
#include "cuda/gemm/tile_walk.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/ptx/sm90.cuh"

namespace blockscale::gpu::sm90 {

// The grid is (split, clusters).
template <class C>
__device__ __forceinline__ plan::StageRange my_stages(const GemmParams& params) {
  const plan::StageRange planned = params.schedule.stage_range(blockIdx.x);
  return {planned.begin * C::kStageParts, planned.end * C::kStageParts};
}

__device__ __forceinline__ void wait_for_inputs(const GemmParams& params) {
  params.joins_prior ? join_prior_kernel() : wait_for_prior_kernel();
}

__device__ __forceinline__ const slab::Footer* footer_of(const GemmParams& params, int group) {
  return reinterpret_cast<const slab::Footer*>(params.footer + group * params.footer_step);
}

// A consumer warp calls this once its wgmma has read the slot.
template <class C>
__device__ __forceinline__ void release_stage(SharedStorage<C>& shared, int slot) {
  if (lane_index() == 0) cuda::ptx::mbarrier_arrive(&shared.stage_ring.empty[slot]);
}

// Calls visit(the box's number in the stage, its corner).
template <class C, class Visit>
__device__ __forceinline__ void for_each_weight_box(const GemmParams& params, const Work& work,
                                                    int column, Visit visit) {
  const int matrix = work.group * params.weights_stacked;
  if constexpr (C::kIsPacked) {
    const int corner[4] = {0, column / slab::kUnitK, work.row / slab::kRows, matrix};
    visit(0, corner);
  } else {
    BS_UNROLL
    for (int box = 0; box < C::kWeightBoxes; ++box) {
      const int corner[3] = {column + box * (C::kStageK / C::kWeightBoxes), work.row, matrix};
      visit(box, corner);
    }
  }
}

template <class C>
__device__ __forceinline__ int first_column_of(const GemmParams& params, int stage) {
  return params.schedule.first_column + stage * C::kStageK;
}

template <class C>
__device__ __forceinline__ void load_stage(const GemmParams& params, SharedStorage<C>& shared,
                                           int slot, const Work& work, int column,
                                           uint64_t policy) {
  namespace ptx = cuda::ptx;
  uint64_t* full = &shared.stage_ring.full[slot];
  const bool has_few = C::kIsFp8 && C::kTokens > kFewTokens && work.tokens <= params.few_tokens;
  const int tokens = has_few ? kFewTokens : params.schedule.tiling.tile_tokens;
  arrive_expecting(
      full, sizeof(typename C::StageWeights) + tokens * (C::kStageBoxes * shared_tile::kRowBytes));
  for_each_weight_box<C>(params, work, column, [&](int box, const auto& corner) {
    load_box(shared.weights[slot][box],
             C::kHasTokenSlabs && has_few ? params.few_weights : params.weights, corner, full,
             policy);
  });
  BS_UNROLL
  for (int box = 0; box < C::kStageBoxes; ++box) {
    const int corner[3] = {column + box * C::kBoxColumns, work.token,
                           work.group * params.x_stacked};
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared.x[slot][box],
                              has_few ? &params.few_x : &params.x, corner, full);
  }
}

// The prior kernel may yet write these weights, which the L2 would see and a stage would not.
template <class C>
__device__ __forceinline__ void prefetch_weights(const GemmParams& params, const Work& work,
                                                 plan::StageRange stages) {
  const int end = smaller(stages.end, stages.begin + params.prefetch_stages);
#pragma unroll 1
  for (int stage = stages.begin; stage < end; ++stage) {
    for_each_weight_box<C>(
        params, work, first_column_of<C>(params, stage),
        [&](int, const auto& corner) { prefetch_box_to_l2(params.weights, corner); });
  }
}

// Runs on one thread.
template <class C>
__device__ __forceinline__ void load_tile(const GemmParams& params, SharedStorage<C>& shared,
                                          const Work& work, plan::StageRange stages, int index,
                                          RingPosition<C::kStages>& position) {
  if (C::kMayBeExtreme) prefetch_to_l2(footer_of(params, work.group));
  // Weights that are read once should not push x and the model's other data out of the L2.
  const uint64_t policy =
      l2_policy(work.tokens <= params.streaming_tokens ? Eviction::kFirst : Eviction::kNormal);
  if (index == blockIdx.y) {
    prefetch_weights<C>(params, work, stages);
    if (params.staged) prefetch_tensor_map(params.out);
    wait_for_inputs(params);
    if (params.leads_next) allow_next_kernel();
  }
  // The next kernel needs about this long to start. Any earlier, its prefetches would compete.
  constexpr int kHandoverStages = 4;
  const bool is_last = index + params.schedule.clusters >= params.most_tiles;
  const int handover = is_last ? stages.end - kHandoverStages : stages.end;
  // Memory is 3% faster for a full tile if it is asked for 256 bytes of each row at once.
  const bool pairs_stages = C::kHasTokenSlabs && C::kStages >= 5 && params.reads_weights_once &&
                            work.tokens > params.few_tokens;
#pragma unroll 1
  for (int stage = stages.begin; stage < stages.end; ++stage, position.advance()) {
    shared.stage_ring.wait_until_empty(position);
    if (pairs_stages && stage % 2 == 0) {
      RingPosition<C::kStages> next = position;
      next.advance();
      shared.stage_ring.wait_until_empty(next);
    }
    load_stage(params, shared, position.slot, work, first_column_of<C>(params, stage), policy);
    if (stage >= handover) allow_next_kernel();
  }
}

// What the loader can work out while other warps set up the barriers. Its divisions would otherwise
// delay the first load.
struct LoaderStart {
  plan::StageRange stages = {};
  Work batched = {};

  template <class C>
  __device__ void find(const GemmParams& params) {
    stages = my_stages<C>(params);
    if (params.groups.kind == Grouping::kBatched)
      batched = params.schedule.tiling.batched_work(params.groups, blockIdx.y);
  }
};

// The few blocks of a last round could not keep memory busy. Over many rounds, that fades.
__device__ __forceinline__ int blocks_for_equal_shares(const TileWalk& walk, int blocks) {
  constexpr int kFewRounds = 16;
  const int tiles = walk.count(blocks * kFewRounds);
  const int rounds = quotient(tiles + blocks - 1, blocks);
  return quotient(tiles + rounds - 1, rounds);
}

template <class C>
__device__ __forceinline__ void run_loader(const GemmParams& params, SharedStorage<C>& shared,
                                           const LoaderStart& start) {
  const plan::StageRange stages = start.stages;
  Work work = start.batched;
  TileWalk walk(params.groups, params.schedule.tiling);
  if (C::kHasTokenSlabs) walk.prefetch(blockIdx.y, gridDim.y);
  if (params.groups.kind != Grouping::kBatched) wait_for_prior_kernel();
  RingPosition<kQueueSlots> entry;
  RingPosition<C::kStages> position;  // of the elected lane, which is always the same
  int stride = params.schedule.clusters;
  for (int index = blockIdx.y;; index += stride, entry.advance()) {
    if (index != blockIdx.y || params.groups.kind != Grouping::kBatched) work = walk.find(index);
    if (C::kHasTokenSlabs && params.groups.kind != Grouping::kBatched && index == blockIdx.y &&
        work.tokens > 0) {
      stride = blocks_for_equal_shares(walk, stride);
      if (index >= stride) work.tokens = 0;
    }
    shared.queue.wait_until_empty(entry);
    if (lane_index() == 0) shared.work[entry.slot] = work;
    shared.queue.mark_full(entry);
    if (work.tokens == 0) break;
    if (elect_one()) load_tile(params, shared, work, stages, index, position);
    __syncwarp();
  }
  allow_next_kernel();
}

// Calls visit(work) for each tile that the loader announces, while it returns true. `work` stays in
// shared memory, where it takes no registers.
template <class C, class Visit>
__device__ __forceinline__ void for_each_work(SharedStorage<C>& shared, Visit visit) {
  for (RingPosition<kQueueSlots> entry;; entry.advance()) {
    shared.queue.wait_until_full(entry);
    const Work& work = shared.work[entry.slot];
    // The vote tells the compiler that a warp takes one branch.
    if (__any_sync(~0U, work.tokens == 0) || !visit(work)) return;
    shared.queue.mark_empty(entry);
  }
}

}  // namespace blockscale::gpu::sm90
