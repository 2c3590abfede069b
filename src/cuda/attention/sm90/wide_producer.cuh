// The wide kernel's producers: they turn a cache's entries into tiles of bfloat16.
#pragma once

#include "cuda/attention/sm90/wide_memory.cuh"

namespace blockscale::gpu::sm90 {

// Four neighbouring lanes hold one entry in their registers, from its load until a stage is free.
class HeldEntry {
 public:
  __device__ void load(const Feed& feed, const Ticket& ticket, int row) {
    const Place place = place_of(feed, ticket);
    values_ = place.exists ? place.values : nullptr;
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

  __device__ bool exists() const { return values_ != nullptr; }
  __device__ float cap() const { return exists() ? bits_float(kNanBits) : -INFINITY; }

  // Under a NaN code or scale, one rotary value becomes NaN, and with it every score of the entry.
  __device__ void decode(Strip (&strips)[kStrips], int row) const {
    uint32_t nans = 0;
    BS_UNROLL
    for (int strip = 0; strip < attention::kScales; ++strip) {
      const uint32_t bytes =
          pick_bytes(strip < 4 ? scales_.x : scales_.y, 0, 0x4040 + strip % 4 * 0x101);
      const uint32_t scale = (__vminu2(bytes, twice(kLargestUsualScale)) + twice(kSmallShift)) << 7;
      const auto decode_eight = [&](uint32_t first, uint32_t second) -> uint4 {
        nans |= nan_marks(first) | nan_marks(second);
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
    if ((nans & kByteSigns) != 0) reinterpret_cast<volatile uint32_t&>(first.x) = kBf16Nan;
    strips[kStrips - 1].chunk(row, own_chunk(row, 1)) = rotary_[1];
    if ((large_marks(scales_.x) | large_marks(scales_.y << 8)) != 0) finish_scaling(strips, row);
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

  __device__ void finish_scaling(Strip (&strips)[kStrips], int row) const {
#pragma unroll 1
    for (int i = 0; i < 2 * attention::kScales; ++i) {
      const uint32_t byte = pick_bytes(scales_.x, scales_.y, i / 2) & 0xFF;
      const uint32_t rest =
          byte == kE8m0Nan
              ? twice(kBf16Nan)
              : twice((127 + larger(byte, kLargestUsualScale) - kLargestUsualScale) << 7);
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

// It asks for a tile's slots two tiles before it stores it, and for its bytes one tile before. No
// load is in flight at publish(), whose fence would wait for it.
class WideProducer {
 public:
  __device__ WideProducer(const AttentionParams& params, WideMemory& memory, int warp, int token)
      : params_(params), memory_(memory), tiles_(memory.tiles[warp]), token_(token) {}

  __device__ void run(const Facts& first_facts) {
    start_token(first_facts);
    HeldEntry entry;
    Label held = ask();
    entry.load(params_.feeds[held.source], ticket_, row());
    for (RingPosition<kWideStages> at; held.exists; at.advance()) {
      const Label next = ask();
      auto& strips = memory_.operands.entries[at.slot];
      TileHeader& header = memory_.headers[at.slot];
      const bool is_plain = params_.feeds[held.source].is_plain;
      if (params_.is_cold && thread() % 4 == 0)
        prefetch_entry(place_of(params_.feeds[next.source], ticket_));
      __syncwarp();
      memory_.ring.sleep_until_empty(at);
      if (thread() == 0) header.is_last = held.is_last;
      if (thread() % 4 == 0) header.caps[row()] = entry.cap();
      const bool has_gaps = __any_sync(~0U, !entry.exists()) != 0;
      if (lane_index() == 0) header.has_gaps[thread() / kWarpThreads] = has_gaps;
      if (is_plain) {
        entry.copy_plain(strips, row());
      } else {
        entry.decode(strips, row());
      }
      publish(at, is_plain);
      entry.load(params_.feeds[next.source], ticket_, row());
      held = next;
    }
  }

 private:
  struct Label {
    bool exists;
    bool is_last;
    int source;
  };

  static __device__ int thread() { return static_cast<int>(threadIdx.x % kProducerThreads); }
  static __device__ int row() { return thread() / 4; }

  __device__ bool has_next_token() const {
    return token_ + token_step() < static_cast<int>(params_.problem.token_count);
  }

  __device__ void start_token(const Facts& facts) const {
    const Tiles tiles(params_, token_, facts);
    __syncwarp();
    if (lane_index() == 0) tiles_ = tiles;
    __syncwarp();
  }

  // For the ticket of the next tile. A token without entries gets one empty tile.
  __device__ Label ask() {
    if (is_spent_ && has_next_token()) {
      token_ += token_step();
      start_token(Facts(Facts::address(params_, token_)));
      tile_ = 0;
      is_spent_ = false;
    }
    ticket_ = tiles_.ask(params_, tile_, row());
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
  Tiles& tiles_;
  int token_;
  int tile_ = split_rank();
  bool is_spent_ = false;
  Ticket ticket_ = {};
};

}  // namespace blockscale::gpu::sm90
