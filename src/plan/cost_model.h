// Estimates how long a plan takes on an H100. docs/development.md says how to fit it anew.
#pragma once

#include "plan/linear_plan.h"

namespace blockscale::plan {

// Times are in nanoseconds. A step is 16 columns of one slab.
struct CostModel {
  double launch = 1272;
  double late_start = 775.8;  // for a block that cannot share its SM with the prior kernel's
  double decode_step = 18.56;
  double tensor_step_per_token = 0.2224;
  double lone_step = 24.23;  // of one warpgroup, which has no other to hide behind
  double lone_step_per_token = 0.2128;
  double stage = 71.45;
  double crowding = 0.1054;  // how much slower tensor cores run when all are busy
  double memory_byte = 0.0002443;
  double cache_byte = 6.207e-05;
  double sm_byte = 0.006247;
  double tile = 635.9;
  double store_per_token = 2.028;  // and slab
  double direct_store_per_token = 6.193;
  double exchange = 221.9;
  double exchange_per_rank = 0.1941;
  double exchange_byte = 0.04259;
  double collision = 0.05384;  // how much of a second block a cluster's SMs get by chance

  double nanoseconds(const LinearShape& shape, const DeviceFacts& device,
                     const LinearPlan& plan) const;
};

}  // namespace blockscale::plan
