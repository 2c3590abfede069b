// From a token to the addresses of its entries. Each step is a load that the next one needs, so
// asking for a value and using it are apart: a warp only waits at the use. A small call waits for
// all these steps, so they have no branch.
#pragma once

#include "cuda/attention/sm90/params.h"
#include "cuda/ptx/sm90_attention.cuh"
#include "cuda/sm90/ring.cuh"

namespace blockscale::gpu::sm90 {

// Each lane holds one, and a whole warp makes every call.
class Facts {
 public:
  // Null if the call has no such fact.
  static __device__ const uint32_t* address(const AttentionParams& params, int token) {
    const FactSource& source = params.facts[smaller(fresh_lane(), kFacts - 1)];
    return source.first + token * source.step;
  }

  __device__ explicit Facts(const uint32_t* address)
      : word_(load_or(address != nullptr, address, 0)) {}

  __device__ int operator[](int fact) const { return __shfl_sync(~0U, word_, fact); }

  // From -1 to kMaxDimension.
  __device__ int position(const AttentionParams& params) const {
    const uint32_t low = (*this)[kPosition];
    const int top = (*this)[kPositionTop];
    const bool is_huge = top > 0 && params.problem.tokens.positions.type == IdType::kInt64;
    return top < 0 ? -1 : static_cast<int>(smaller(is_huge ? ~0U : low, uint32_t{kMaxDimension}));
  }

 private:
  uint32_t word_;
};

// A word of a list, as it was loaded.
struct Ticket {
  uint32_t low, high;
  uint32_t entry;
};

struct Place {
  const uint8_t* values;
  const uint8_t* scales;
  bool exists;
};

__device__ __forceinline__ Place place_of(const Feed& feed, const Ticket& ticket) {
  const uint32_t page = ticket.low >> (feed.page_shift - feed.entry_shift);
  const uint32_t size = 1U << feed.page_shift;
  const uint32_t within = (feed.is_derived ? ticket.entry : ticket.low) & (size - 1);
  const uint8_t* start = feed.bytes + page * feed.page_stride;
  return {start + within * attention::kValueBytes,
          start + (size * attention::kValueBytes + within * attention::kScaleBytes),
          ticket.high == 0 && page < feed.pages};
}

// For an entry of a cache whose stage is not free yet.
__device__ __forceinline__ void prefetch_entry(const Place& place) {
  if (!place.exists) return;
  prefetch_to_l2(place.scales);
  prefetch_bytes_to_l2(place.values, attention::kValueBytes);
}

// A token's two lists as attention::list_of() has them, one after the other, each in whole tiles.
class alignas(16) Tiles {
 public:
  __device__ Tiles(const AttentionParams& params, int token, const Facts& facts) {
    const auto given = [&](int fact, int otherwise) {
      const int value = facts[fact];
      return params.facts[fact].first != nullptr ? value : otherwise;
    };
    const int position = facts.position(params);
    const int request = given(kRequest, token);
    const bool is_padding = facts[kWindowSlotTop] < 0;
    BS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Feed& feed = params.feeds[i];
      const int length = given(kLength + i, feed.limit);
      const uint32_t row = feed.is_derived ? request : token;
      const int end = larger(feed.is_derived ? feed.ratio.quotient(position + 1) : length, 0);
      const int first = larger(end - feed.window, 0);
      lists_[i] = {
          feed.words + row * feed.row_words, first,
          is_padding || row >= feed.rows ? 0 : larger(smaller(end, feed.limit) - first, 0)};
    }
  }

  __device__ int count() const { return tiles_of(0) + tiles_of(1); }
  __device__ int source_of(int tile) const { return tile >= tiles_of(0) ? 1 : 0; }

  // Beyond the last tile there are no entries.
  __device__ Ticket ask(const AttentionParams& params, int tile, int row) const {
    const int source = source_of(tile);
    const Feed& feed = params.feeds[source];
    const List list = source == 0 ? lists_[0] : lists_[1];
    const int index = (tile - source * tiles_of(0)) * kTileEntries + row;
    const uint32_t entry = list.first + index;
    const bool is_listed = index < list.length;
    const uint32_t* word = list.words + (entry >> feed.entry_shift) * feed.word_step;
    return {load_or(is_listed, word, ~0U), load_or(is_listed && feed.word_step == 2, word + 1, 0),
            entry};
  }

 private:
  struct List {
    const uint32_t* words;  // its row of the feed's
    int first;
    int length;
  };

  __device__ int tiles_of(int source) const {
    return ceil_div(static_cast<uint32_t>(lists_[source].length), kTileEntries);
  }

  List lists_[2];
};

// Brings to the L2 what Tiles will ask for first. A whole warp calls this, and may do so before the
// prior kernel has ended.
__device__ __forceinline__ void prefetch_lists(const AttentionParams& params, int token) {
  constexpr int kLineWords = 32;
  const uint32_t word = fresh_lane() * kLineWords;
  BS_UNROLL
  for (const Feed& feed : params.feeds) {
    if (!feed.is_derived && word < feed.limit * feed.word_step)
      prefetch_to_l2(feed.words + token * feed.row_words + word);
  }
  if (const uint32_t* fact = Facts::address(params, token)) prefetch_to_l2(fact);
}

// A token's RoPE. Each lane holds the angle of one pair, and a whole warp makes every call.
class Rotation {
 public:
  __device__ Rotation(const AttentionParams& params, const Facts& facts) {
    const attention::SparseProblem& problem = params.problem;
    const int row = smaller(larger(facts.position(params), 0), params.last_rope_row);
    const float* cosine =
        static_cast<const float*>(problem.rope.data) + row * problem.rope.row_stride + fresh_lane();
    const bool is_needed = problem.prepare_q || problem.unrotate;
    cosine_ = bits_float(load_or(is_needed, cosine, 0));
    sine_ = bits_float(load_or(is_needed, cosine + attention::kRotaryPairs, 0));
  }

  __device__ float2 own_angle() const { return {cosine_, sine_}; }
  __device__ float cosine(int pair) const { return __shfl_sync(~0U, cosine_, pair); }
  __device__ float sine(int pair) const { return __shfl_sync(~0U, sine_, pair); }

 private:
  float cosine_, sine_;
};

}  // namespace blockscale::gpu::sm90
