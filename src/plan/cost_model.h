// Estimates how long a plan takes on an H100. docs/development.md says how to fit it anew.
#pragma once

#include "plan/linear_plan.h"

namespace blockscale::plan {

// Times are in nanoseconds. A step is 16 columns of one slab.
struct CostModel {
  double launch = 773.6;
  double late_start = 1533;  // for a block that cannot share its SM with the prior kernel's
  double decode_step = 14.57;
  double tensor_step_per_token = 0.1863;
  double lone_step = 18.52;  // of one warpgroup, which has no other to hide behind
  double lone_step_per_token = 0.1224;
  double stage = 153.8;
  double crowding = 0.2138;  // how much slower tensor cores run when all are busy
  double memory_byte = 0.0003898;
  double cache_byte = 1.434e-07;
  double sm_byte = 0.0001517;
  double tile = 1157;
  double store_per_token = 0.004262;  // and slab
  double direct_store_per_token = 5.962;
  double exchange = 0.0013;
  double exchange_per_rank = 0.001018;
  double exchange_byte = 0.02823;
  double collision = 0.4199;  // how much of a second block a cluster's SMs get by chance

  double nanoseconds(const LinearShape& shape, const DeviceFacts& device,
                     const LinearPlan& plan) const;
};

}  // namespace blockscale::plan
