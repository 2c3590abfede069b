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

// A token's local experts, with -1 for none. Each has its slot in the low bits, so the first slot
// that names an expert is a minimum, and Hopper takes two of those in an instruction.
struct alignas(16) Choice {
  static constexpr int kMaxExperts = (1 << 15) / kMaxSlots;

  std::int16_t keys[kMaxSlots];

  BS_INLINE int expert(int slot) const { return keys[slot] >> 3; }
  BS_INLINE void set(int slot, int expert) {
    keys[slot] = static_cast<std::int16_t>(expert * kMaxSlots + slot);
  }

  // Or kMaxSlots.
  BS_INLINE uint32_t first_slot(int expert) const {
    const auto offset = static_cast<uint16_t>(-expert * kMaxSlots);
#ifdef __CUDA_ARCH__
    const uint4 words = *reinterpret_cast<const uint4*>(keys);
    uint32_t both = kMaxSlots * 0x10001U;
    BS_UNROLL
    for (const uint32_t word : {words.x, words.y, words.z, words.w})
      both = __viaddmin_u16x2(word, offset * 0x10001U, both);
    return smaller(both >> 16, both & 0xFFFF);
#else
    uint16_t first = kMaxSlots;
    for (const std::int16_t key : keys) first = smaller(first, static_cast<uint16_t>(key + offset));
    return first;
#endif
  }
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
    const uint32_t first = choices[token].first_slot(expert);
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
