// Estimates how long a plan takes on an H100. docs/development.md says how to fit it anew.
#pragma once

#include "plan/linear_plan.h"

namespace blockscale::plan {

// Times are in nanoseconds. A step is 16 columns of one slab.
struct CostModel {
  double launch = 1516;
  double late_start = 352.5;  // for a block that cannot share its SM with the prior kernel's
  double full_sm = 503.4;     // for two blocks on one SM, which keep the next kernel's out
  double decode_step = 21.43;
  double tensor_step_per_token = 0.2569;
  double lone_step = 21.18;  // of one warpgroup, which has no other to hide behind
  double lone_step_per_token = 0.1733;
  double lone_stage = 101.3;
  double stage = 31.43;
  double crowding = 0.03892;  // how much slower tensor cores run when all are busy
  double memory_byte = 0.0001678;
  double cache_byte = 6.716e-05;
  double sm_byte = 0.005299;
  double tile = 589.5;
  double store_per_token = 2.169;  // and slab
  double direct_store_per_token = 2.535;
  double exchange = 3.606;
  double exchange_per_rank = 0.559;
  double exchange_byte = 0.03757;
  double collision = 0.06768;  // how much of a second block a cluster's SMs get by chance

  double nanoseconds(const LinearShape& shape, const DeviceFacts& device,
                     const LinearPlan& plan) const;
};

}  // namespace blockscale::plan
