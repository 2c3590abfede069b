// Estimates how long a plan takes on an H100. docs/development.md says how to fit it anew.
#pragma once

#include "plan/linear_plan.h"

namespace blockscale::plan {

// Times are in nanoseconds. A step is 16 columns of one slab.
struct CostModel {
  double launch = 1758;
  double late_start = 389.2;  // for a block that cannot share its SM with the prior kernel's
  double full_sm = 358.2;     // for two blocks on one SM, which keep the next kernel's out
  double decode_step = 21.66;
  double tensor_step_per_token = 0.2595;
  double lone_step = 20.61;  // of one warpgroup, which has no other to hide behind
  double lone_step_per_token = 0.2069;
  double lone_stage = 95.85;
  double stage = 29.09;
  double crowding = 0.04071;  // how much slower tensor cores run when all are busy
  double memory_byte = 0.0001417;
  double cache_byte = 5.383e-05;
  double sm_byte = 0.006326;
  double tile = 458.7;
  double store_per_token = 2.34;  // and slab
  double direct_store_per_token = 2.739;
  double exchange = 0.6387;
  double exchange_per_rank = 0.2622;
  double exchange_byte = 0.03285;
  double collision = 0.03131;  // how much of a second block a cluster's SMs get by chance

  double nanoseconds(const LinearShape& shape, const DeviceFacts& device,
                     const LinearPlan& plan) const;
};

}  // namespace blockscale::plan
