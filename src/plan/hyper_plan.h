// How a cluster of Hopper's hyper-connection kernel divides a tile of tokens.
#pragma once

#include "core/base.h"

namespace blockscale::plan {

// Nothing here depends on the number of tokens, so neither do a token's bits.
struct HyperPlan {
  static constexpr int kTokens = 8;  // of a tile
  static constexpr int kWarpColumns = 32;
  static constexpr int kMaxRanks = 16;
  static constexpr int kMinWarps = 8;
  static constexpr int kMaxWarps = 16;
  static constexpr int kScaleWarps = 4;  // that share a block of FP8
  static constexpr int kMaxWidth = kMaxRanks * kMaxWarps * kWarpColumns;

  int warps;  // of a block, with columns
  int ranks;  // the blocks of a cluster; st.async is undefined in a lone one

  constexpr explicit HyperPlan(int width)
      : warps(larger(round_up(ceil_div(width, kMaxRanks * kWarpColumns), kScaleWarps), kMinWarps)),
        ranks(larger(ceil_div(width, warps * kWarpColumns), 2)) {}

  // Each token's gates are worked out by one block. In odd turns, those are the last blocks.
  BS_INLINE constexpr int shift(int turn) const { return (turn & 1) * larger(ranks - kTokens, 0); }
  BS_INLINE constexpr int owner(int token, int turn) const { return token % ranks + shift(turn); }

  // A block owns this token, and every ranks-th after it, as far as the tile has them.
  BS_INLINE constexpr int first_owned(int rank, int turn) const {
    return rank < shift(turn) ? kTokens : rank - shift(turn);
  }
  BS_INLINE constexpr int owned_count(int rank, int turn) const {
    int count = 0;
    for (int token = first_owned(rank, turn); token < kTokens; token += ranks) ++count;
    return count;
  }

  // Where a token's owner receives the sums of `sender`. It is under kMaxRanks.
  BS_INLINE constexpr int slot(int token, int sender) const {
    return token - token % ranks + sender;
  }
};

// How many clusters take `tiles`, if the GPU holds `resident` at once, with two blocks on an SM.
// For a few turns, the second block gains less than its copy of fn costs, unless that comes early.
constexpr int64_t hyper_clusters(int64_t tiles, int resident, bool constant_fn) {
  constexpr int kFewTurns = 5;
  const int half = ceil_div(resident, 2);
  if (constant_fn && tiles <= resident) return tiles;
  const int64_t most = tiles <= int64_t{kFewTurns} * half ? half : resident;
  return ceil_div(tiles, ceil_div(tiles, most));
}

}  // namespace blockscale::plan
