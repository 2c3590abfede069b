// Which of Hopper's attention kernels takes a call, and how many blocks share a token's entries.
#pragma once

#include <initializer_list>

#include "core/base.h"

namespace blockscale::plan {

inline constexpr int kAttentionTileEntries = 64;

// A block takes one token, some of its heads, and its entries in tiles. Times are in us.
struct AttentionKernel {
  int heads;
  int most_splits;
  int blocks_per_sm;
  float start, tile, join;      // of a lone block
  float busy_start, busy_tile;  // what a block adds to the time of a full SM
};

inline constexpr AttentionKernel kAttention8 = {8, 10, 2, 3.0F, 1.2F, 0.8F, 0.6F, 1.0F};
inline constexpr AttentionKernel kAttention16 = {16, 10, 2, 3.5F, 1.4F, 1.0F, 0.8F, 1.3F};
inline constexpr AttentionKernel kAttention64 = {64, 5, 1, 6.0F, 1.9F, 3.0F, 3.5F, 1.9F};

struct AttentionShape {
  int64_t tokens;
  int heads;
  int64_t entries;  // that a token may have
  bool has_plain;
};

struct AttentionPlan {
  AttentionKernel kernel;
  int splits = 1;
};

constexpr float estimate(const AttentionPlan& plan, const AttentionShape& shape, int sms) {
  // A list is often far shorter than its room, and none of V4-Pro's selections is longer.
  constexpr int64_t kUsualEntries = 128 + 1024;
  const AttentionKernel& kernel = plan.kernel;
  const int64_t blocks = shape.tokens * ceil_div(shape.heads, kernel.heads) * plan.splits;
  const auto tiles = static_cast<float>(
      ceil_div(smaller(shape.entries, kUsualEntries), kAttentionTileEntries * plan.splits));
  const float join = plan.splits > 1 ? kernel.join : 0;
  const auto waves = static_cast<float>(ceil_div(blocks, sms * kernel.blocks_per_sm));
  const auto turns = static_cast<float>(ceil_div(blocks, sms));
  return larger(waves * (kernel.start + tiles * kernel.tile + join),
                kernel.start + join + turns * (kernel.busy_start + tiles * kernel.busy_tile));
}

// Only the widest kernel reads plain entries. An invariant plan depends on nothing but the heads.
constexpr AttentionPlan plan_attention(const AttentionShape& shape, int sms, bool is_invariant) {
  if (is_invariant) {
    if (shape.has_plain || shape.heads > kAttention16.heads) return {kAttention64};
    return {shape.heads > kAttention8.heads ? kAttention16 : kAttention8};
  }
  AttentionPlan best{kAttention64};
  for (const AttentionKernel& kernel : {kAttention64, kAttention16, kAttention8}) {
    if (shape.has_plain && kernel.heads != kAttention64.heads) continue;
    for (int splits = 1; splits <= smaller(kernel.most_splits, sms); ++splits) {
      const AttentionPlan plan{kernel, splits};
      if (estimate(plan, shape, sms) < estimate(best, shape, sms)) best = plan;
    }
  }
  return best;
}

}  // namespace blockscale::plan
