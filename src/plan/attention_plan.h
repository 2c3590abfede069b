// Which of Hopper's attention kernels takes a call, and how many blocks share a token's entries.
#pragma once

#include <initializer_list>

#include "core/base.h"

namespace blockscale::plan {

inline constexpr int kAttentionTileEntries = 64;

// A block takes one token, some of its heads, and its entries in tiles. Times are in us, and fit an
// H100's for 1 to 512 tokens whose entries come from memory.
struct AttentionKernel {
  int heads;
  int most_splits;
  int blocks_per_sm;
  float start, join;
  float tile, shared_tile;  // alone on an SM, and beside another block
};

inline constexpr AttentionKernel kAttention8 = {8, 10, 2, 4.0F, 0.4F, 1.6F, 3.2F};
inline constexpr AttentionKernel kAttention16 = {16, 10, 2, 5.8F, 0.1F, 1.8F, 3.6F};
inline constexpr AttentionKernel kAttention64 = {64, 5, 1, 6.5F, 1.1F, 2.8F, 2.8F};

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

// A cluster lies within one group of SMs, so large clusters leave some unused.
constexpr int resident_blocks(int splits, int blocks_per_sm, int sms) {
  constexpr int kGroupSms = 18;
  if (splits <= 2 || sms < kGroupSms) return sms * blocks_per_sm;
  return sms / kGroupSms * (kGroupSms * blocks_per_sm / splits * splits);
}

constexpr float estimate(const AttentionPlan& plan, const AttentionShape& shape, int sms) {
  // A list is often far shorter than its room, and none of V4-Pro's selections is longer.
  constexpr int64_t kUsualEntries = 128 + 1024;
  const AttentionKernel& kernel = plan.kernel;
  const int64_t blocks = shape.tokens * ceil_div(shape.heads, kernel.heads) * plan.splits;
  const auto tiles = static_cast<float>(
      ceil_div(smaller(shape.entries, kUsualEntries), kAttentionTileEntries * plan.splits));
  const float join = plan.splits > 1 ? kernel.join : 0;
  const auto waves =
      static_cast<float>(ceil_div(blocks, resident_blocks(plan.splits, kernel.blocks_per_sm, sms)));
  const bool shares_sms = blocks > resident_blocks(plan.splits, 1, sms);
  return waves * (kernel.start + join + tiles * (shares_sms ? kernel.shared_tile : kernel.tile));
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
