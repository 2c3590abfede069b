// The arithmetic of a thin expert layer, of up to 16 tokens: its tiles, and who takes which.
//
// Nothing is sorted. A row of h is token * top_k + slot, for the first of the token's slots that
// names the expert.
#pragma once

#include "core/base.h"

// These loops mostly have one turn, and their code runs once.
#ifdef __CUDA_ARCH__
#define BS_ROLLED _Pragma("unroll 1")
#else
#define BS_ROLLED
#endif

namespace blockscale::thin_moe {

inline constexpr int kMaxTokens = 16;
inline constexpr int kMaxSlots = 8;
inline constexpr int kMaxPairs = kMaxTokens * kMaxSlots;

// A token's local experts, with -1 for none.
struct alignas(16) Choice {
  std::int16_t experts[kMaxSlots];
};

// An expert with all of its tokens.
struct alignas(16) Tile {
  uint64_t slots;  // a nibble for each token
  int expert;
  uint32_t tokens;  // a bit for each

  BS_INLINE bool has(int token) const { return (tokens >> token & 1) != 0; }
  BS_INLINE int slot(int token) const { return static_cast<int>(slots >> 4 * token & 15); }
  BS_INLINE int row(int token, int top_k) const { return token * top_k + slot(token); }

  // Of the pairs of a token and a slot that name this expert, exactly one leads.
  BS_INLINE bool is_led_by(int token, int own_slot) const {
    return slot(token) == own_slot && (tokens & ((1U << token) - 1)) == 0;
  }

  // Without its first `count` tokens.
  BS_INLINE uint32_t tokens_after(int count) const {
    uint32_t rest = tokens;
    BS_ROLLED
    for (int i = 0; i < count; ++i) rest &= rest - 1;
    return rest;
  }
};

BS_INLINE Tile find_tile(const Choice* choices, int tokens, int expert) {
  Tile tile{0, expert, 0};
  BS_ROLLED
  for (int token = tokens - 1; token >= 0; --token) {
    const Choice choice = choices[token];
    uint32_t first = kMaxSlots;
    BS_UNROLL
    for (int slot = kMaxSlots - 1; slot >= 0; --slot)
      first = choice.experts[slot] == expert ? slot : first;
    tile.slots = tile.slots << 4 | first;
    tile.tokens = tile.tokens << 1 | (first < kMaxSlots ? 1 : 0);
  }
  return tile;
}

// Deals the routed experts' jobs out in turns. The first `busy` workers start with a job of the
// shared expert, which needs no routing, and sit out that many `turns` for it.
struct Deal {
  int workers;
  int busy;
  int turns;

  // A worker's n-th routed job. The numbers grow with n.
  BS_INLINE int job(int worker, int n) const {
    const int others = workers - busy;
    const int turn = worker < busy ? n + turns : n;
    return turn < turns ? turn * others + worker - busy
                        : turns * others + (turn - turns) * workers + worker;
  }
};

}  // namespace blockscale::thin_moe
