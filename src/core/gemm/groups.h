// Which rows of x meet which weight. A dense product is a batch of one.
#pragma once

#include "core/stacks.h"

namespace blockscale {

enum class Grouping : uint8_t {
  kBatched,  // each group has its own matrix of x and of the output
  kMasked,   // likewise, and index[g] of its rows count
  kOffsets,  // the groups share one matrix, and rows index[g] to index[g + 1] are group g's
  kIndexed,  // likewise, and index[row] names the group at the start of each run of rows
};

inline constexpr int kIndexedRun = 128;

// Consecutive tokens of one group.
struct Segment {
  int group;
  int first_token;
  int tokens;
};

struct Groups {
  Grouping kind = Grouping::kBatched;
  int count = 1;
  int tokens = 0;  // in a matrix of x
  const std::int32_t* index = nullptr;
  int expected_tokens = tokens;  // in a group; only a hint

  BS_INLINE constexpr bool is_stacked() const {
    return kind == Grouping::kBatched || kind == Grouping::kMasked;
  }
  BS_INLINE constexpr int matrices() const { return is_stacked() ? count : 1; }
  BS_INLINE constexpr int segments() const {
    return kind == Grouping::kIndexed ? ceil_div(tokens, kIndexedRun) : count;
  }

  BS_INLINE int clamped(int position) const { return smaller(larger(index[position], 0), tokens); }

  // How many tokens of this matrix of x may be used.
  BS_INLINE int tokens_in(int matrix) const {
    return kind == Grouping::kMasked ? clamped(matrix) : tokens;
  }

  // Where a segment starts, unless an earlier one starts later.
  BS_INLINE int least_start(int number) const {
    return kind == Grouping::kOffsets ? clamped(number) : 0;
  }

  // `start` is the largest least_start() up to this number. The segment may be empty.
  BS_INLINE Segment segment(int number, int start) const {
    if (is_stacked()) return {number, 0, tokens_in(number)};
    if (kind == Grouping::kOffsets) return {number, start, larger(clamped(number + 1) - start, 0)};
    const int first = number * kIndexedRun;
    const int group = index[first];
    return {group, first, group >= 0 && group < count ? smaller(tokens - first, kIndexedRun) : 0};
  }
};

}  // namespace blockscale
