// Whether a layer takes Hopper's two kernels for thin expert layers, and how they share out the SMs
// and their memory.
//
// A block has two warpgroups, each with a ring of its own. A job is one slab of one expert.
#pragma once

#include <optional>

#include "core/gemm/slab_layout.h"
#include "core/moe/thin.h"

namespace blockscale::plan {

struct ThinMoeShape {
  int tokens;
  int top_k;
  int hidden;
  int width;
  int shared_width;  // or 0
  bool is_shared_fp8;
  bool has_router;
  int ranked_experts;  // among which the kernels choose; 0 if the ids are given
  int sms;
};

// A block's shared memory holds the header, the rings, the input, and then the rest.
struct ThinMoeLaunch {
  static constexpr int kWarpgroups = 2;
  static constexpr int kStageColumns = 256;  // of FP4; a stage of FP8 has half as many
  static constexpr int kSlotBytes = 9 << 10;
  static constexpr int kMaxSlots = 6;
  static constexpr int kHeaderBytes = 4 << 10;

  int width;  // wgmma's N: 8 or 16 rows
  int blocks;
  int cluster;
  int slots;        // of each ring
  int input_bytes;  // of the block
  int rest_bytes;
  int least_bytes;
  thin_moe::Deal deal;

  BS_INLINE constexpr int input_offset() const {
    return kHeaderBytes + kWarpgroups * slots * kSlotBytes;
  }
  constexpr int shared_bytes() const {
    return larger(input_offset() + input_bytes + rest_bytes, least_bytes);
  }
};

struct ThinMoePlan {
  static constexpr int kMaxRanked = 384;
  static constexpr int kMaxColumns = 4096;  // of a warpgroup: a lane holds one FP8 scale
  static constexpr int kSmBytes = 228 << 10;
  static constexpr int kReservedBytes = 1 << 10;  // by CUDA, for each block

  ThinMoeLaunch gate_up;  // its workers are clusters, whose warpgroups divide K
  ThinMoeLaunch down;     // its workers are the warpgroups of the cluster that owns a slab
  // Stages of the shared expert that each ring asks the L2 for before the prior kernel has ended,
  // and the stage of its first job, of either kind, up to which it does so afterwards.
  int early_stages;
  int late_stages;

  constexpr bool shares_sms() const {
    return gate_up.shared_bytes() + down.shared_bytes() + 2 * kReservedBytes <= kSmBytes;
  }
};

constexpr bool fits_thin_moe(const ThinMoeShape& shape) {
  constexpr int kMost = ThinMoePlan::kMaxColumns;
  return shape.tokens <= thin_moe::kMaxTokens && shape.top_k > 0 &&
         shape.top_k <= thin_moe::kMaxSlots && shape.ranked_experts <= ThinMoePlan::kMaxRanked &&
         (shape.hidden | shape.width | shape.shared_width) % 128 == 0 &&
         shape.hidden >= 2 * ThinMoeLaunch::kStageColumns && shape.hidden <= 2 * kMost &&
         larger(shape.width, shape.shared_width) <= kMost &&
         larger(shape.hidden, 2 * shape.shared_width) <= shape.sms * slab::kRows;
}

// The five steps stay wherever they may be faster. With few slabs in H, the down product would
// leave most SMs idle.
constexpr bool prefers_thin_moe(const ThinMoeShape& shape) {
  const bool fills_memory = shape.hidden >= 2048 || shape.hidden * shape.width <= 1 << 20;
  return fills_memory && (shape.shared_width > 0 || shape.has_router);
}

// None if the kernels do not take the shape.
constexpr std::optional<ThinMoePlan> plan_thin_moe(const ThinMoeShape& shape) {
  using Launch = ThinMoeLaunch;
  if (!fits_thin_moe(shape)) return std::nullopt;
  // Blocks of over half an SM are never put two to an SM while other SMs stay empty.
  constexpr int kOverHalf = ThinMoePlan::kSmBytes / 2;
  const int width = round_up(shape.tokens, 8);
  const int rank_bytes = shape.tokens * shape.ranked_experts * 4;
  const int shared_cost = shape.is_shared_fp8 ? 2 : 1;
  const int most_jobs =
      (shape.tokens * shape.top_k * shape.width + shape.shared_width) / slab::kRowPairs;
  const bool splits = 2 * most_jobs <= shape.sms && shape.hidden >= 4 * Launch::kStageColumns;
  const int workers = splits ? most_jobs : shape.sms;
  ThinMoePlan plan{};
  plan.early_stages = 4;
  plan.late_stages = 12;
  plan.gate_up = {.width = width,
                  .blocks = splits ? 2 * workers : workers,
                  .cluster = splits ? 2 : 1,
                  .slots = 4,
                  .input_bytes = width * round_up(shape.hidden, Launch::kStageColumns),
                  .rest_bytes = 2 * width * slab::kRows * 4 + rank_bytes,  // two inboxes first
                  .least_bytes = kOverHalf,
                  .deal = {workers, shape.shared_width / slab::kRowPairs, shared_cost}};

  const int slabs = shape.hidden / slab::kRows;
  const int cluster = 2 * slabs <= shape.sms ? 2 : 1;
  const int columns = round_up(larger(shape.width, shape.shared_width), Launch::kStageColumns);
  // Short rows of h are staged sixteen in the time of eight.
  const int down_width = shape.tokens > 4 && columns <= 512 ? 16 : width;
  plan.down = {
      .width = down_width,
      .blocks = slabs * cluster,
      .cluster = cluster,
      // Filling more would slow the first kernel down by more than it gains.
      .slots = columns <= 512 || width == 8 ? 3 : 5,
      // The ranks lie where h will.
      .input_bytes = larger(Launch::kWarpgroups * down_width * columns, round_up(rank_bytes, 16)),
      .rest_bytes = shape.tokens * (shape.top_k + 1) * slab::kRows * 2 / cluster,  // the results
      .least_bytes = 0,
      .deal = {Launch::kWarpgroups * cluster, shape.shared_width > 0 ? 1 : 0,
               ceil_div(shared_cost * shape.shared_width, shape.width)}};

  // Beside the first kernel, the second one routes and fills its rings while it waits.
  while (!plan.shares_sms() && plan.down.slots > 3) --plan.down.slots;
  if (!plan.shares_sms()) {
    plan.down.slots = Launch::kMaxSlots;
    plan.down.least_bytes = kOverHalf;
  }
  for (Launch* launch : {&plan.gate_up, &plan.down}) {
    while (launch->shared_bytes() + ThinMoePlan::kReservedBytes > ThinMoePlan::kSmBytes) {
      if (--launch->slots < 3) return std::nullopt;
    }
  }
  return plan;
}

}  // namespace blockscale::plan
