// Finds a block's pieces of work. Block b takes pieces b, b + blocks, and so on; those of one tile
// of rows are consecutive.
//
// A lone warp takes microseconds over a few hundred instructions. So while the prior kernel still
// runs, each lane works out one candidate schedule, divisions and all.
#pragma once

#include "cuda/moe/sm90/config.cuh"

namespace blockscale::gpu::sm90 {

// A whole warp walks together.
template <class C>
class ExpertWalk {
 public:
  // Reads no memory.
  __device__ explicit ExpertWalk(const ExpertParams& params)
      : schedule(plan::candidate_schedule(C::kernel(), params.shape, lane_index())),
        params_(params),
        cost_(params.shape, schedule),
        place_(place_of(blockIdx.x)),
        step_(place_of(gridDim.x)) {
    static_assert(C::kernel().widths() * C::kernel().splits() <= kWarpThreads);
    for_each_number([](int& number) { asm volatile("" : "+r"(number)); });
  }

  // The loads bypass the L1, which may be stale until the prior kernel has ended.
  __device__ void start() {
    const int4 summary = __ldcg(reinterpret_cast<const int4*>(params_.summary));
    read_tile();
    tiles_ = summary.y;
    const uint32_t cost = magnitude_bits(cost_.of({summary.x, summary.y, summary.z}));
    const int best = __reduce_min_sync(~0U, (cost & ~31U) | lane_index()) % kWarpThreads;
    const auto take = [&](int& number) { number = __shfl_sync(~0U, number, best); };
    for_each_number(take);
    if (C::kIsNarrow) take(tile_.x), take(tile_.y), take(tile_.z), take(tile_.w);
  }

  __device__ ExpertWork next() {
    const ExpertWork work{{tile_.x, tile_.y, place_.tile < tiles_ ? tile_.z : 0, tile_.w},
                          place_.slab_tile * C::kWarpgroups >> schedule.split_shift};
    place_ = {place_.tile + step_.tile, place_.slab_tile + step_.slab_tile};
    if (place_.slab_tile >= schedule.slab_tiles)
      place_ = {place_.tile + 1, place_.slab_tile - schedule.slab_tiles};
    read_tile();
    return work;
  }

  // How many of the work's slabs the weight has.
  __device__ int slabs_of(const ExpertWork& work) const {
    return smaller(C::kWarpgroups >> schedule.split_shift, params_.weights.slabs - work.first_slab);
  }

  plan::ExpertSchedule schedule;

 private:
  struct Place {
    int tile;
    int slab_tile;
  };

  __device__ Place place_of(uint32_t index) const {
    const auto count = static_cast<uint32_t>(schedule.slab_tiles);
    return {static_cast<int>(index / count), static_cast<int>(index % count)};
  }

  // Those that differ between the candidates.
  template <class Visit>
  __device__ void for_each_number(Visit visit) {
    visit(schedule.rows), visit(schedule.weight_offset), visit(schedule.stage_bytes),
        visit(schedule.slots);
    if (!C::kIsNarrow) return;
    visit(schedule.split_shift), visit(schedule.slab_tiles), visit(schedule.stages);
    visit(place_.tile), visit(place_.slab_tile), visit(step_.tile), visit(step_.slab_tile);
  }

  // It is read ahead, before it is known to exist.
  __device__ void read_tile() {
    tile_ = __ldcg(
        reinterpret_cast<const int4*>(params_.tiles + smaller(place_.tile, params_.last_tile)));
  }

  const ExpertParams& params_;
  plan::ScheduleCost cost_;
  Place place_;
  Place step_;
  int tiles_ = 0;
  int4 tile_ = {};
};

}  // namespace blockscale::gpu::sm90
