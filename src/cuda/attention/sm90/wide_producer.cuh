// The wide kernel's producer: it turns a cache's entries into tiles of bfloat16.
#pragma once

#include "cuda/attention/sm90/wide_memory.cuh"

namespace blockscale::gpu::sm90 {

// Four neighbouring lanes hold one entry in their registers, from its load until a stage is free.
class HeldEntry {
 public:
  __device__ void load(const Feed& feed, const Ticket& ticket, int row) {
    const Place place = place_of(feed, ticket);
    values_ = place.values;
    const bool reads = values_ != nullptr && !feed.is_plain;
    scales_ = load_pair_or_zero(reads, place.scales);
    BS_UNROLL
    for (int strip = 0; strip < attention::kScales; ++strip)
      codes_[strip] =
          load_or_zero(reads, values_ + strip * attention::kCodesPerScale + 16 * part());
    BS_UNROLL
    for (int i = 0; i < 2; ++i)
      rotary_[i] = load_or_zero(reads, values_ + attention::kCodes + 16 * own_chunk(row, i));
  }

  __device__ float cap() const { return values_ != nullptr ? bits_float(kNanBits) : -INFINITY; }

  // Under a NaN code or scale, one rotary value becomes NaN, and with it every score of the entry.
  __device__ void decode(Strip (&strips)[kStrips], int row) const {
    uint32_t nans = 0;
    BS_UNROLL
    for (int strip = 0; strip < attention::kScales; ++strip) {
      const uint32_t bytes =
          pick_bytes(strip < 4 ? scales_.x : scales_.y, 0, 0x4040 + strip % 4 * 0x101);
      const uint32_t scale = (__vminu2(bytes, twice(kLargestUsualScale)) + twice(kSmallShift)) << 7;
      const auto decode_eight = [&](uint32_t first, uint32_t second) -> uint4 {
        nans |= ((first & 0x7F7F7F7F) + 0x01010101) | ((second & 0x7F7F7F7F) + 0x01010101);
        return {multiply_pairs(small_pair<0, 1>(first), scale),
                multiply_pairs(small_pair<2, 3>(first), scale),
                multiply_pairs(small_pair<0, 1>(second), scale),
                multiply_pairs(small_pair<2, 3>(second), scale)};
      };
      strips[strip].chunk(row, 2 * part()) = decode_eight(codes_[strip].x, codes_[strip].y);
      strips[strip].chunk(row, 2 * part() + 1) = decode_eight(codes_[strip].z, codes_[strip].w);
    }
    uint4& first = strips[kStrips - 1].chunk(row, own_chunk(row, 0));
    first = rotary_[0];
    // Merged with that store, it would make ptxas copy the value as soon as it is loaded, and wait.
    if ((nans & 0x80808080) != 0) reinterpret_cast<volatile uint32_t&>(first.x) = kBf16Nan;
    strips[kStrips - 1].chunk(row, own_chunk(row, 1)) = rotary_[1];
    if ((large_bytes(scales_.x) | large_bytes(scales_.y << 8)) != 0) finish_scaling(strips, row);
  }

  __device__ void copy_plain(Strip (&strips)[kStrips], int row) const {
    BS_UNROLL
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int chunk = own_chunk(row, i % 2);
      gather_or_zero(&strips[i / 2].chunk(row, chunk),
                     values_ + i / 2 * shared_tile::kRowBytes + 16 * chunk, values_ != nullptr);
    }
  }

 private:
  static __device__ int part() { return lane_index() % 4; }

  // Neighbouring rows take opposite halves first, so that they meet in no bank.
  static __device__ int own_chunk(int row, int turn) { return part() + (row + turn) % 2 * 4; }

  static __device__ uint32_t large_bytes(uint32_t word) {
    return ((word & 0x7F7F7F7F) + (255 - kLargestUsualScale) * 0x01010101) & word & 0x80808080;
  }

  __device__ void finish_scaling(Strip (&strips)[kStrips], int row) const {
#pragma unroll 1
    for (int i = 0; i < 2 * attention::kScales; ++i) {
      const uint32_t byte = pick_bytes(scales_.x, scales_.y, i / 2) & 0xFF;
      const uint32_t rest = byte == kE8m0Nan
                                ? twice(kBf16Nan)
                                : power_pair(larger(byte, kLargestUsualScale) - kLargestUsualScale);
      uint4& chunk = strips[i / 2].chunk(row, 2 * part() + i % 2);
      chunk = {multiply_pairs(chunk.x, rest), multiply_pairs(chunk.y, rest),
               multiply_pairs(chunk.z, rest), multiply_pairs(chunk.w, rest)};
    }
  }

  const uint8_t* values_;
  uint2 scales_;
  uint4 codes_[attention::kScales];
  uint4 rotary_[2];
};

// It asks for a tile's slots two tiles before it stores it, and for its bytes one tile before.
class WideProducer {
 public:
  __device__ WideProducer(const AttentionParams& params, WideMemory& memory, int warp)
      : params_(params), memory_(memory), tiles_(memory.lists[warp - kConsumerWarps]) {}

  __device__ void run() {
    HeldEntry entries[kTurns];
    tiles_.start(params_, token_);
    Label held = ask();
    BS_UNROLL
    for (int i = 0; i < kTurns; ++i)
      entries[i].load(params_.feeds[held.source], tickets_[i], row(i));
    Label next = ask();
    for (RingPosition<kWideStages> at; held.exists; at.advance()) {
      auto& strips = memory_.operands.entries[at.slot];
      TileHeader& header = memory_.headers[at.slot];
      const bool is_plain = params_.feeds[held.source].is_plain;
      memory_.ring.wait_until_empty(at);
      if (threadIdx.x % kWarpgroupThreads == 0) header.is_last = held.is_last;
      BS_UNROLL
      for (int i = 0; i < kTurns; ++i) {
        if (lane_index() % 4 == 0) header.caps[row(i)] = entries[i].cap();
        if (is_plain) {
          entries[i].copy_plain(strips, row(i));
        } else {
          entries[i].decode(strips, row(i));
        }
        if (i == kTurns - 1) publish(at, is_plain);
        entries[i].load(params_.feeds[next.source], tickets_[i], row(i));
      }
      held = next;
      next = ask();
    }
  }

 private:
  static constexpr int kTurnEntries = kWarpgroupThreads / 4;
  static constexpr int kTurns = kWideEntries / kTurnEntries;

  struct Label {
    bool exists;
    bool is_last;
    int source;
  };

  static __device__ int row(int turn) {
    return turn * kTurnEntries + static_cast<int>(threadIdx.x % kWarpgroupThreads / 4);
  }

  __device__ bool has_next_token() const {
    return token_ + token_step() < params_.problem.token_count;
  }

  // For the tickets of the next tile. A token without entries gets one empty tile.
  __device__ Label ask() {
    if (is_spent_ && has_next_token()) {
      token_ += token_step();
      tiles_.start(params_, token_);
      tile_ = 0;
      is_spent_ = false;
      if (has_next_token() && row(0) < kWarpThreads / 4)
        prefetch_lists(params_, token_ + token_step());
    }
    BS_UNROLL
    for (int i = 0; i < kTurns; ++i) tickets_[i] = tiles_.ask(params_, tile_, row(i));
    const Label label = {!is_spent_, tile_ + params_.splits >= tiles_.count(),
                         tiles_.source_of(tile_)};
    tile_ += params_.splits;
    is_spent_ = label.is_last;
    return label;
  }

  __device__ void publish(RingPosition<kWideStages> at, bool is_plain) {
    if (is_plain) {
      commit_copies();
      wait_for_copies<0>();
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    memory_.ring.mark_full(at);
  }

  const AttentionParams& params_;
  WideMemory& memory_;
  int token_ = first_token();
  int tile_ = split_rank();
  bool is_spent_ = false;
  Tiles<kWideEntries> tiles_;
  Ticket tickets_[kTurns];
};

}  // namespace blockscale::gpu::sm90
