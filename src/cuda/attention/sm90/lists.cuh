// From a token to the addresses of its entries. Each step is a load that the next one needs, so
// asking for a value and using it are apart: a warp only waits at the use.
#pragma once

#include "cuda/attention/sm90/params.h"
#include "cuda/ptx/sm90_attention.cuh"
#include "cuda/sm90/ring.cuh"

namespace blockscale::gpu::sm90 {

// A token's number in an IdView, or 0 if that has no data.
class PendingId {
 public:
  __device__ PendingId(const IdView& ids, int token) : is_int64_(ids.type == IdType::kInt64) {
    const uint32_t* words = address(ids, token);
    low_ = load_or(ids.data != nullptr, words, 0);
    high_ = load_or(ids.data != nullptr && is_int64_, words + 1, 0);
  }

  static __device__ const uint32_t* address(const IdView& ids, int token) {
    return static_cast<const uint32_t*>(ids.data) +
           token * ids.row_stride * (ids.type == IdType::kInt64 ? 2 : 1);
  }

  __device__ int64_t value() const {
    return is_int64_ ? static_cast<int64_t>(uint64_t{high_} << 32 | low_) : static_cast<int>(low_);
  }

 private:
  bool is_int64_;
  uint32_t low_, high_;
};

// A word of a list, as it was loaded.
struct Ticket {
  uint32_t low, high;
  uint32_t entry;
};

// Both are null if there is no such entry.
struct Place {
  const uint8_t* values;
  const uint8_t* scales;
};

__device__ __forceinline__ Place place_of(const Feed& feed, const Ticket& ticket) {
  const uint32_t page = ticket.low >> (feed.page_shift - feed.entry_shift);
  const uint32_t size = 1U << feed.page_shift;
  const uint32_t within = (feed.is_derived ? ticket.entry : ticket.low) & (size - 1);
  const uint8_t* start = feed.bytes + page * feed.page_stride;
  const bool exists = ticket.high == 0 && page < feed.pages;
  return {
      exists ? start + within * attention::kValueBytes : nullptr,
      exists ? start + (size * attention::kValueBytes + within * attention::kScaleBytes) : nullptr};
}

// A list, as a warp keeps it in shared memory.
struct alignas(16) ListView {
  const uint32_t* words;  // its row of the feed's
  int first;
  int length;
};
using ListViews = ListView[2];

// A token's two lists, one after the other, each in whole tiles. Only their real lengths count.
template <int kTileEntries>
class Tiles {
 public:
  // `views` are the warp's own.
  __device__ explicit Tiles(ListViews& views) : views_(views) {}

  __device__ void start(const AttentionParams& params, int token) {
    const attention::SparseProblem& problem = params.problem;
    const attention::Tokens& tokens = problem.tokens;
    const auto ask_length = [&](const attention::Source& source) {
      return static_cast<int>(
          load_or(source.lengths != nullptr, source.lengths + token, source.width));
    };
    const int lengths[2] = {ask_length(problem.source), ask_length(problem.extra)};
    const PendingId own_slot(tokens.window_slots, token);
    const PendingId position(tokens.positions, token);
    const int request = load_or(tokens.requests != nullptr, tokens.requests + token, token);
    const attention::Standing standing = {own_slot.value() < 0, position.value(), request};
    int tiles[2];
    __syncwarp();
    BS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Feed& feed = params.feeds[i];
      const attention::List list =
          list_of(i == 0 ? problem.source : problem.extra, standing, lengths[i]);
      const int row = feed.is_derived ? list.request : token;
      if (lane_index() == 0)
        views_[i] = {feed.words + row * feed.row_words, list.first, list.length};
      tiles[i] = ceil_div(static_cast<uint32_t>(list.length), kTileEntries);
    }
    __syncwarp();
    first_tiles_ = uniform(tiles[0]);
    count_ = uniform(tiles[0] + tiles[1]);
  }

  __device__ int count() const { return count_; }
  __device__ int source_of(int tile) const { return tile >= first_tiles_ ? 1 : 0; }

  // Beyond the last tile there are no entries.
  __device__ Ticket ask(const AttentionParams& params, int tile, int row) const {
    const int source = source_of(tile);
    const Feed& feed = params.feeds[source];
    const ListView list = views_[source];
    const int index = (tile - source * first_tiles_) * kTileEntries + row;
    const uint32_t entry = list.first + index;
    const bool is_listed = index < list.length;
    const uint32_t* word = list.words + (entry >> feed.entry_shift) * feed.word_step;
    return {load_or(is_listed, word, ~0U), load_or(is_listed && feed.word_step == 2, word + 1, 0),
            entry};
  }

 private:
  ListViews& views_;
  int first_tiles_ = 0;
  int count_ = 0;
};

// Brings to the L2 what Tiles will ask for first. A whole warp calls this, and may do so before the
// prior kernel has ended.
__device__ __forceinline__ void prefetch_lists(const AttentionParams& params, int token) {
  constexpr int kLineWords = 32;
  const attention::SparseProblem& problem = params.problem;
  const int lane = lane_index();
  const auto prefetch_if = [](const void* array, const void* address) {
    if (array != nullptr) prefetch_to_l2(address);
  };
  BS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const attention::Source& source = i == 0 ? problem.source : problem.extra;
    const Feed& feed = params.feeds[i];
    if (!feed.is_derived && lane * kLineWords < source.width * feed.word_step)
      prefetch_to_l2(feed.words + token * feed.row_words + lane * kLineWords);
    if (lane == 0) prefetch_if(source.lengths, source.lengths + token);
  }
  if (lane != 0) return;
  const attention::Tokens& tokens = problem.tokens;
  prefetch_if(tokens.positions.data, PendingId::address(tokens.positions, token));
  prefetch_if(tokens.window_slots.data, PendingId::address(tokens.window_slots, token));
  prefetch_if(tokens.requests, tokens.requests + token);
  prefetch_if(problem.sink, problem.sink);
}

// A token's RoPE. Each lane holds the angle of one pair, and a whole warp makes every call.
class Rotation {
 public:
  __device__ Rotation(const attention::SparseProblem& problem, const PendingId& position) {
    const float* row = attention::rope_row(problem.rope, position.value()) + lane_index();
    const bool is_needed = problem.prepare_q || problem.unrotate;
    cosine_ = bits_float(load_or(is_needed, row, 0));
    sine_ = bits_float(load_or(is_needed, row + attention::kRotaryPairs, 0));
  }

  __device__ float cosine(int pair) const { return __shfl_sync(~0U, cosine_, pair); }
  __device__ float sine(int pair) const { return __shfl_sync(~0U, sine_, pair); }

 private:
  float cosine_, sine_;
};

}  // namespace blockscale::gpu::sm90
