// Estimates how long a plan takes on an H100. docs/development.md says how to fit it anew.
#pragma once

#include "plan/linear_plan.h"

namespace blockscale::plan {

// Times are in nanoseconds. A step is 16 columns of one slab, and its width is wgmma's N.
struct CostModel {
  double launch;
  double late_start;  // for a block that cannot share its SM with the prior kernel's
  double full_sm;     // for two blocks on one SM, which keep the next kernel's out
  double decode_step;
  double tensor_step_per_width;
  double lone_step;  // of one warpgroup, which has no other to hide behind
  double lone_step_per_width;
  double lone_stage;
  double stage;
  double crowding;  // how much slower tensor cores run when all are busy
  double memory_byte;
  double cache_byte;
  double sm_byte;
  double tile;
  double store_per_width;  // and slab
  double direct_store_per_width;
  double exchange;
  double exchange_per_rank;
  double exchange_byte;
  double collision;  // how much of a second block a cluster's SMs get by chance

  double scale = 0;  // for each one that a warpgroup stops for

  // Factors, in the cases named.
  double coarse_scales_step = 1;
  double token_slab_stores = 1;
  double one_line_memory = 1;  // a stage takes 128 bytes from each FP8 row

  // Shared memory bounds token slabs, so each of their tiles has its own time for a stage.
  double token_slab_crowding = 0;
  std::array<double, kTokenSlabTiles> token_slab_stages = {};

  double nanoseconds(const LinearShape& shape, const DeviceFacts& device,
                     const LinearPlan& plan) const;
};

const CostModel& cost_model(Pairing pairing);

}  // namespace blockscale::plan
