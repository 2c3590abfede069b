// How Hopper's kernel for thin products divides them: up to 16 tokens of floats, by several
// weights.
//
// A cluster takes a few slabs of 64 rows from one weight, and its blocks divide K. Each block keeps
// its columns of x in shared memory, in the weight's type.
#pragma once

#include <array>
#include <optional>

#include "blockscale/linear.h"
#include "plan/linear_plan.h"

namespace blockscale::plan {

struct ThinShape {
  struct Weight {
    int rows = 0;
    int value_bytes = 0;  // 1 for FP8, 2 for bfloat16

    bool operator==(const Weight&) const = default;
  };

  int tokens;
  int columns;
  int max_blocks;  // 0 for no limit
  int count = 0;
  std::array<Weight, kMaxProducts> weights = {};

  bool operator==(const ThinShape&) const = default;
};

struct ThinPlan {
  static constexpr int kMaxTokens = 16;
  static constexpr int kMaxSlabs = 4;       // of a cluster
  static constexpr int kStepColumns = 256;  // blocks take whole steps of K
  static constexpr int kMaxSteps = 32;      // of a block with 8 tokens
  static constexpr int kStageBytes = slab::kRows * 256;
  static constexpr int kMaxSlots = 6;
  static constexpr int kHeaderBytes = 4 << 10;
  static constexpr int kSharedBytes = 113 << 10;  // so that the next kernel starts beside this one

  int width;  // wgmma's N: 8 or 16 tokens
  int split;
  int steps;
  int slots;         // of the ring
  int early_stages;  // of constant weights, that a block has in flight while the prior kernel runs
  int x_bytes;
  int inbox_bytes;
  std::array<int, kMaxProducts> slabs;              // that each weight gives a cluster
  std::array<int, kMaxProducts + 1> first_cluster;  // of each weight; the last is their number

  int clusters() const { return first_cluster.back(); }
  int shared_bytes() const { return kHeaderBytes + slots * kStageBytes + x_bytes + inbox_bytes; }

  BS_INLINE constexpr StageRange step_range(int rank) const {
    return {steps * rank / split, steps * (rank + 1) / split};
  }
};

// The plan that gives a cluster about `load` slabs of FP8, or half as many of bfloat16, if they
// fit.
std::optional<ThinPlan> make_thin_plan(const ThinShape& shape, const DeviceFacts& device, int split,
                                       int load);

// None if the weights are too large for one wave of blocks. No dimension is zero.
std::optional<ThinPlan> plan_thin(const ThinShape& shape, const DeviceFacts& device);

}  // namespace blockscale::plan
