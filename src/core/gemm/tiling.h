// How a matrix product is cut into tiles. They are numbered segment by segment.
#pragma once

#include "core/gemm/groups.h"

namespace blockscale {

// For positive `divisor`. A GPU takes 100 ns for an integer division, and these delay its first
// load. Its float32 one errs by two last places, which is under 0.5 / divisor here.
BS_INLINE int quotient(int value, int divisor) {
#ifdef __CUDA_ARCH__
  if (value < 1 << 20)
    return static_cast<int>(
        __fdividef(static_cast<float>(value) + 0.5F, static_cast<float>(divisor)));
#endif
  return value / divisor;
}

// One tile of the output. There is none if `tokens` is 0.
struct alignas(16) Work {
  int group;
  int row;  // the first of the weight's
  int token;
  int tokens;
};

struct Tiling {
  int tile_rows;
  int tile_tokens;
  int row_tiles;
  int token_tiles;  // in a whole matrix of x

  // Tiles are ordered in bands of this many row tiles, so that those in flight together form a
  // rough square and share their operands in the L2.
  static constexpr int kBand = 16;

  // `count` is the segment's number of token tiles, and `index` counts from its first tile.
  BS_INLINE Work work(const Segment& segment, int count, int index) const {
    int row = index;
    int token = 0;
    if (count > 1) {
      const int first_row = quotient(index, count) & -kBand;
      const int height = smaller(kBand, row_tiles - first_row);
      const int within = index - first_row * count;
      const int column = quotient(within, height);
      row = first_row + within - column * height;
      token = column * tile_tokens;
    }
    return {segment.group, row * tile_rows, segment.first_token + token,
            smaller(segment.tokens - token, tile_tokens)};
  }

  // For Grouping::kBatched, whose segments are all alike.
  BS_INLINE Work batched_work(const Groups& groups, int index) const {
    const int each = row_tiles * token_tiles;
    if (index >= each * groups.count) return {};
    const int group = groups.count == 1 ? 0 : quotient(index, each);
    return work({group, 0, groups.tokens}, token_tiles, index - group * each);
  }
};

// The most token tiles that any index can ask for.
constexpr int64_t most_token_tiles(const Groups& groups, int64_t tile_tokens) {
  if (groups.kind == Grouping::kIndexed)
    return groups.segments() * ceil_div(int64_t{kIndexedRun}, tile_tokens);
  if (groups.is_stacked()) return groups.count * ceil_div(int64_t{groups.tokens}, tile_tokens);
  const int64_t used = smaller(groups.count, groups.tokens);
  return used + (groups.tokens - used) / tile_tokens;
}

}  // namespace blockscale
