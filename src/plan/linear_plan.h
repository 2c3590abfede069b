// Chooses the Hopper kernel's tile, split and grid for a problem.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "plan/schedule.h"
#include "plan/tiles.h"

namespace blockscale::plan {

struct DeviceFacts {
  // clusters[b - 1][s - 1] clusters of s blocks run at once if an SM holds b blocks. A cluster
  // stays within one GPC, so this is less than b * SMs / s.
  std::array<std::array<int, kMaxSplit>, 2> clusters;

  bool operator==(const DeviceFacts&) const = default;
};

// As an H100 SXM reports them; for tests and tools that run without a GPU.
inline constexpr DeviceFacts kH100 = {
    {{{132, 66, 39, 30, 22, 17, 15, 15}, {264, 132, 79, 62, 47, 39, 32, 30}}}};

struct LinearShape {
  int64_t tokens;  // in a matrix of x
  int64_t rows;
  int64_t columns;
  bool can_stage;  // the output is 16-bit, with rows aligned to 16 bytes
  bool batch_invariant;
  int max_blocks;  // 0 for no limit
  Pairing pairing = Pairing::kNvfp4Bf16;
  bool has_coarse_scales = false;
  Grouping grouping = Grouping::kBatched;
  int groups = 1;
  int64_t expected_tokens = tokens;  // in a group
  bool follows_small_kernel = false;

  bool operator==(const LinearShape&) const = default;
};

struct LinearPlan {
  int tile;  // in tiles(pairing)
  Schedule schedule;
  bool staged;
  int prefetch_stages;  // of weights, into the L2, while the prior kernel ends
  int segments;         // that are likely to have tokens
  int token_tiles;      // that each is likely to have

  // Whether to ask for so much shared memory that no two blocks fit on one SM.
  bool keeps_blocks_apart;

  int likely_tiles() const { return segments * token_tiles * schedule.tiling.row_tiles; }
};

// The plan with this tile and split, if there is one.
std::optional<LinearPlan> make_plan(const LinearShape& shape, const DeviceFacts& device, int tile,
                                    int split);

// How many columns one launch may sum into a float32 result. Tensor cores truncate as they add,
// which costs a sum of positive terms 2e-9 of its value for each column.
constexpr int64_t float32_part_columns(int64_t columns, int most = 7168) {
  return round_up(ceil_div(columns, ceil_div(columns, most)), kLargestStageK);
}

std::vector<LinearPlan> all_plans(const LinearShape& shape, const DeviceFacts& device);

// The plan that the cost model likes best. No dimension is zero.
LinearPlan plan_linear(const LinearShape& shape, const DeviceFacts& device);

}  // namespace blockscale::plan
