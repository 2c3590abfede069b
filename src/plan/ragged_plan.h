// How the Hopper kernel for ragged tokens shares out its work. As in logits_plan.h, but the entries
// are known only on the device.
//
// A warp reads a bundle of 32 tokens, a lane each. Neighbours that see the same request's keys form
// entries, each led by its first token. A page costs more in an entry of more tiles, since one
// batch holds both decode tokens and prompts. A Share's `entry` is a bundle here.
#pragma once

#include "core/indexer/ragged.h"
#include "plan/logits_plan.h"

namespace blockscale::plan {

inline constexpr int kBundleTokens = 32;

// In the time of one tile's product with a page. Memory gives a page in about two.
inline constexpr int kLeastPageCost = 2;
inline constexpr int kRaggedStartCost = 24;
inline constexpr int kStartTiles = 4;  // of queries, whose staging that covers

// For each further tile. It counts only where blocks take whole entries: a block that gets the rest
// of one stages it all the same.
constexpr int staging_cost(const LogitsPlan& plan, int blocks) {
  return plan.rows >= 2 * blocks * plan.most_rows() ? 14 : 0;
}

// Whether a token may follow the one before it in an entry. The last of an entry sees the most.
BS_INLINE constexpr bool continues(const indexer::TokenKeys& before,
                                   const indexer::TokenKeys& token) {
  return before.count > 0 && token.request == before.request && token.count >= before.count;
}

// The rows of the entry that starts at this place of a bundle, or 0 if none does. `breaks` has a
// bit for each token that does not continue, the first among them. `most_rows` is a power of two.
BS_INLINE int rows_led_by(int place, uint32_t breaks, int most_rows) {
  constexpr int kLast = kBundleTokens - 1;
  const uint32_t earlier = breaks << (kLast - place);
  const uint32_t later = breaks >> place >> 1 | 1U << (kLast - place);
#ifdef __CUDA_ARCH__
  const int behind = __clz(earlier);
  const int ahead = __ffs(later);
#else
  const int behind = __builtin_clz(earlier);
  const int ahead = __builtin_ctz(later) + 1;
#endif
  return (behind & (most_rows - 1)) == 0 ? smaller(ahead, most_rows) : 0;
}

struct RaggedEntry {
  int rows;
  int pages;
  int page_cost;
  int start_cost;

  // `keys` are those that its last row scores.
  BS_INLINE constexpr RaggedEntry(const LogitsPlan& plan, int rows, int keys)
      : rows(rows),
        pages(rows > 0 ? Span::page_of(keys + indexer::kPageKeys - 1) : 0),
        page_cost(larger(plan.tiles_of(rows), kLeastPageCost)),
        start_cost(kRaggedStartCost +
                   plan.staging_cost * larger(plan.tiles_of(rows) - kStartTiles, 0)) {}

  BS_INLINE constexpr int cost() const { return pages > 0 ? start_cost + pages * page_cost : 0; }

  // The pages whose work begins within a share. The bundle's earlier entries cost `before`.
  BS_INLINE constexpr indexer::Range pages_in(const Share& share, int before) const {
    return {pages_below(share.skipped - before), pages_below(share.skipped + share.left - before)};
  }

 private:
  BS_INLINE constexpr int pages_below(int work) const {
    const auto paged = static_cast<uint32_t>(larger(work - start_cost, 0));
    return smaller(static_cast<int>(ceil_div(paged, static_cast<uint32_t>(page_cost))), pages);
  }
};

// The same share, counted from the next bundle. This one cost `total`.
BS_INLINE constexpr Share after_bundle(const Share& share, int total) {
  return {share.entry + 1, share.skipped - total, share.left};
}

BS_INLINE constexpr bool is_spent(const Share& share) { return share.skipped + share.left <= 0; }

// What WholeBlocks needs to deal out work that is counted as above, among so many entries.
BS_INLINE LogitsPlan with_ragged_entries(LogitsPlan plan, int entries) {
  plan.entries = entries;
  plan.start_cost = kRaggedStartCost;
  return plan;
}

}  // namespace blockscale::plan
