// How the Hopper logits kernel shares out its work.
//
// Rows that see the same pages form an entry, whose queries stay in shared memory while its pages
// stream past. An entry's work is counted in pages, plus some for its start. Each block takes an
// equal run of all entries' work, so one long context spreads over all SMs. If it costs less than
// a second start, each entry gets whole blocks instead.
#pragma once

#include "core/indexer/problems.h"

namespace blockscale::plan {

inline constexpr int kTileHeads = 64;  // wgmma's N
inline constexpr int kMostHeadTiles = indexer::kMaxHeads / kTileHeads;

struct RowRun {
  int family;
  int first;
  int count;
};

struct Head {
  int row;  // within its entry
  int number;
};

struct LogitsPlan {
  int rows;
  bool is_paired;   // whether a tile holds two rows, of up to 32 heads each
  int row_tiles;    // that a row takes otherwise: one, or pairs
  int half_share;   // of a row that half a tile is, in 256ths, rounded up
  int family_rows;  // that may share pages: a sequence's
  int entry_rows;   // at most
  int family_entries;
  int entries;
  int start_cost;
  int staging_cost = 0;  // for ragged tokens alone

  explicit LogitsPlan(const indexer::LogitsProblem& problem)
      : rows(problem.rows()),
        is_paired(problem.heads() <= kTileHeads / 2),
        row_tiles(problem.heads() <= kTileHeads ? 1
                                                : 2 * ceil_div(problem.heads(), 2 * kTileHeads)),
        half_share(ceil_div(256, row_halves())),
        family_rows(problem.keys.table.pages != nullptr
                        ? static_cast<int>(problem.keys.table.rows_per_sequence)
                        : most_rows()),
        entry_rows(smaller(family_rows, most_rows())),
        family_entries(ceil_div(family_rows, entry_rows)),
        entries(ceil_div(rows, family_rows) * family_entries),
        start_cost(4 + 6 / tiles_of(entry_rows)) {}

  BS_INLINE constexpr int row_halves() const { return is_paired ? 1 : 2 * row_tiles; }
  BS_INLINE constexpr int most_rows() const { return 2 * kMostHeadTiles * half_share >> 8; }
  BS_INLINE constexpr int tiles_of(int count) const {
    return is_paired ? (count + 1) / 2 : count * row_tiles;
  }

  // What lies at a place in one half of a tile.
  BS_INLINE constexpr Head head_at(int half, int place) const {
    const int row = half * half_share >> 8;
    return {row, (half - row * row_halves()) * (kTileHeads / 2) + place};
  }

  // The count may be under 1, in a sequence that the rows end within.
  BS_INLINE constexpr RowRun rows_of(int entry) const {
    int family = entry;
    int skipped = 0;
    if (family_entries > 1) {
      family = entry / family_entries;
      skipped = entry % family_entries * entry_rows;
    }
    const int first = family * family_rows + skipped;
    return {family, first, smaller(smaller(entry_rows, family_rows - skipped), rows - first)};
  }
};

// The positions that any of an entry's rows sees.
struct Span {
  int start = kMaxDimension;
  int end = 0;

  BS_INLINE constexpr void include(const indexer::Range& range) {
    if (range.start == range.end) return;
    start = smaller(start, range.start);
    end = larger(end, range.end);
  }

  static BS_INLINE constexpr int page_of(int key) {
    return static_cast<int>(static_cast<uint32_t>(key) / indexer::kPageKeys);
  }
  BS_INLINE constexpr int first_page() const { return page_of(start); }
  BS_INLINE constexpr int pages() const {
    return end == 0 ? 0 : page_of(end - 1) + 1 - first_page();
  }
  BS_INLINE constexpr int cost(const LogitsPlan& plan) const {
    return end == 0 ? 1 : pages() + plan.start_cost;
  }
};

// What remains of a block's run of work.
struct Share {
  int entry;
  int skipped;  // of that entry's work, which earlier blocks took
  int left;

  // Moves on, and returns the numbers of the pages that the block takes of the entry just passed.
  BS_INLINE constexpr indexer::Range take(const LogitsPlan& plan, const Span& span) {
    const int first = larger(skipped - plan.start_cost, 0);
    const int end = smaller(skipped + left - plan.start_cost, span.pages());
    *this = {entry + 1, 0, left - (span.cost(plan) - skipped)};
    return {span.first_page() + first, span.first_page() + end};
  }
};

// An entry's own blocks. Those of all entries are at most `all_blocks`.
struct WholeBlocks {
  uint32_t count = 0;
  uint32_t each = 0;  // pages
  uint32_t pages = 0;
  bool is_too_slow = false;

  static BS_INLINE constexpr bool may_suit(const LogitsPlan& plan, uint32_t total_cost,
                                           int all_blocks) {
    return plan.entries < all_blocks && all_blocks < 1 << 9 && total_cost < 1 << 22;
  }

  WholeBlocks() = default;
  BS_INLINE constexpr WholeBlocks(const LogitsPlan& plan, uint32_t cost, uint32_t total_cost,
                                  int all_blocks) {
    if (cost <= 1) return;
    pages = cost - plan.start_cost;
    count = 1 + cost * (all_blocks - plan.entries) / total_cost;
    each = (pages + count - 1) / count;
    is_too_slow = each * all_blocks > total_cost + plan.start_cost * all_blocks;
  }

  BS_INLINE constexpr Share share(const LogitsPlan& plan, int entry, uint32_t block) const {
    const auto first = static_cast<int>(block * each);
    const int left = smaller(static_cast<int>(each), static_cast<int>(pages) - first);
    return {entry, plan.start_cost + first, left};
  }
};

}  // namespace blockscale::plan
