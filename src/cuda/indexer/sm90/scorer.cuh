// The logits kernel's main loop. A thread has a quarter of two keys, 8 apart, and then a quarter of
// their products with the heads. Taking two tiles or two pages at a time halves the shuffles and
// stores. Two pages also halve the loads of weights, which otherwise take a quarter of shared
// memory's time, but registers hold two only in E4M3. A logit's sums have the same order either
// way.
#pragma once

#include "cuda/indexer/sm90/config.cuh"
#include "cuda/ptx/sm80.cuh"

namespace blockscale::gpu::sm90 {

template <class C>
class Scorer {
 public:
  __device__ Scorer(const LogitsParams& params, LogitsStorage<C>& shared, int warp)
      : params_(params),
        shared_(shared),
        warpgroup_(warp / 4),
        half_(warp >> 1 & 1),
        turn_(warp / 4) {}

  __device__ __forceinline__ void score(int rows, indexer::Range pages) {
    const int tiles = C::kMostTiles == 1 ? 1 : params_.plan.tiles_of(rows);
    if constexpr (C::kMostTiles == 1) {
      only_row_ = shared_.rows[0];
      BS_UNROLL
      for (int j = 0; j < 4; ++j) only_weights_[j] = shared_.weights[j][threadIdx.x % 4];
    }
    int index = pages.start + turn_;
    if constexpr (C::kPages == 2) {
      // A row of several tiles would get another order of sums in a pair than in a lone page.
      const int end = params_.plan.row_tiles == 1 ? pages.end - C::kWarpgroups : 0;
#pragma unroll 1
      for (; index < end; index += 2 * C::kWarpgroups) score_pages<2>(index, tiles);
    }
#pragma unroll 1
    for (; index < pages.end; index += C::kWarpgroups) score_pages<1>(index, tiles);
    turn_ = index - pages.end;
  }

 private:
  static __device__ int first_key() { return threadIdx.x / 32 % 4 * 16; }
  static __device__ int key() { return first_key() + lane_index() / 4; }
  static __device__ int second() { return threadIdx.x / 2 % 2; }

  template <int kPages>
  __device__ __forceinline__ void score_pages(int index, int tiles) {
    BS_UNROLL
    for (int page = 0; page < kPages; ++page) {
      read_page(page, index + page * C::kWarpgroups);
      held_[page] = at_;
      at_.advance();
    }
    constexpr int kTiles = kPages == 2 ? 1 : C::kTiles;
    if constexpr (C::kMostTiles == 1) {
      score_tiles<1, 1>(0);
    } else {
      int tile = 0;
#pragma unroll 1
      for (; tile + kTiles <= tiles; tile += kTiles) score_tiles<kPages, kTiles>(tile);
      if (kTiles == 2 && tile < tiles) score_tiles<1, 1>(tile);
    }
  }

  __device__ __forceinline__ void read_page(int page, int index) {
    const uint8_t* codes = shared_.codes[warpgroup_][at_.slot];
    const auto& notes = shared_.notes[warpgroup_][at_.slot];
    auto& a = a_[page];
    shared_.rings[warpgroup_].wait_until_full(at_);
    typename C::Key quarters[2];
    if constexpr (C::kOperand == indexer::Operand::kE4m3) {
      BS_UNROLL
      for (int step = 0; step < C::kSteps; ++step)
        load_matrices(a[step], codes + (offset_ ^ 32 * step));
    } else {
      BS_UNROLL
      for (int i = 0; i < 2; ++i)
        quarters[i].read(codes + 8 * i * C::kKeyBytes, offset_, notes.scales + key() + 8 * i);
    }
    if (page == 0 || second() != 0) {
      position_ = index * indexer::kPageKeys + own_key_;
      scale_ = C::Key::kIsFp8 ? bits_float(notes.scales[own_key_]) : 1;
      exists_ = notes.exists[half_];
    }

    if constexpr (C::kOperand != indexer::Operand::kE4m3) {
      BS_UNROLL
      for (int i = 0; i < 2; ++i) {
        uint32_t operands[C::Key::kRegisters];
        quarters[i].widen(operands);
        BS_UNROLL
        for (int j = 0; j < C::Key::kRegisters; ++j) a[j / 2][j % 2 * 2 + i] = operands[j];
      }
    }
    BS_UNROLL
    for (int step = 0; step < C::kSteps; ++step) pin(a[step]);
  }

  template <int kCount>
  __device__ __forceinline__ void start(int page, int tile, float (&dots)[kCount]) const {
    const uint64_t queries =
        shared_tile::descriptor(shared_address(shared_.queries), tile * (C::kTileBytes / 16));
    wgmma_fence();
    BS_UNROLL
    for (int k = 0; k < C::kSteps; ++k) {
      const auto& a = a_[page][k];
      const uint64_t b = queries + (k / 4 * sizeof shared_.queries[0] + k % 4 * 32) / 16;
      if constexpr (C::kOperand == indexer::Operand::kE4m3) wgmma_e4m3(dots, a, b, k > 0);
      if constexpr (C::kOperand == indexer::Operand::kFp16) wgmma_fp16(dots, a, b, k > 0);
      if constexpr (C::kOperand == indexer::Operand::kBf16) wgmma_bf16(dots, a, b, k > 0);
    }
    wgmma_commit();
  }

  template <int kPages, int kTiles>
  __device__ __forceinline__ void score_tiles(int tile) {
    // If two pages take turns in one array, ptxas 13.0 may drop the first one's product, without a
    // warning. Its trace in the SASS is an empty HGMMA on gdesc[URZ].
    float dots[kPages][kTiles * plan::kTileHeads / 2];
    BS_UNROLL
    for (int page = 0; page < kPages; ++page) start(page, tile, dots[page]);
    float4 fours[4 * kTiles];
    const auto read_weights = [&](int j) {
      fours[j] = C::kMostTiles == 1 ? only_weights_[j % 4]
                                    : shared_.weights[4 * tile + j][threadIdx.x % 4];
    };
    constexpr int kEarly = 4;  // as many as the registers allow
    BS_UNROLL
    for (int j = 0; j < kEarly; ++j) read_weights(j);
    float sums[2 * kPages * kTiles][2] = {};  // for each half of a product and each of two keys
    BS_UNROLL
    for (int page = 0; page < kPages; ++page) {
      page + 1 < kPages ? wgmma_wait<1>() : wgmma_wait<0>();
      pin(dots[page]);
      // No sooner: an arrival can overtake reads of shared memory, and so can the TMA that it
      // starts.
      if (page + 1 == kPages && tile == 0) {
        BS_UNROLL
        for (int i = 0; i < kPages; ++i) shared_.rings[warpgroup_].mark_empty(held_[i]);
      }
      BS_UNROLL
      for (int j = 0; j < 4 * kTiles; ++j) {
        if (j >= kEarly) read_weights(j);
        const float weights[4] = {fours[j].x, fours[j].y, fours[j].z, fours[j].w};
        BS_UNROLL
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[2 * page + j / 2][i / 2 % 2];
          const float dot = dots[page][8 * j + i];
          sum = fmaf(weights[i / 4 * 2 + i % 2], indexer::at_least_zero(dot), sum);
        }
      }
      if constexpr (kPages == 2) pin(sums[2 * page]), pin(sums[2 * page + 1]);
    }
    if constexpr (kPages == 2) {
      finish_pages(tile, sums);
    } else {
      finish_tiles<kTiles>(tile, sums);
    }
  }

  // These two add up the four quarters. Bit 0 of a lane names its key, and bit 1 its page.
  __device__ __forceinline__ void finish_pages(int tile, const float (&sums)[4][2]) {
    if constexpr (C::kIsPaired) {
      BS_UNROLL
      for (int half = 0; half < 2; ++half)
        store(shared_.rows[2 * tile + half], trade_both(sums[half], sums[2 + half]));
    } else {
      store(shared_.rows[tile], trade(whole(sums[0], sums[1]), whole(sums[2], sums[3]), 2));
    }
  }

  // Here bit 1 names the row.
  template <int kTiles>
  __device__ __forceinline__ void finish_tiles(int tile, const float (&sums)[2 * kTiles][2]) {
    float wholes[2] = {};
    BS_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      if constexpr (C::kIsPaired) {
        store(shared_.rows[2 * (tile + t) + second()], trade_both(sums[2 * t], sums[2 * t + 1]));
      } else {
        wholes[t] = whole(sums[2 * t], sums[2 * t + 1]);
      }
    }
    if constexpr (!C::kIsPaired) {
      const LogitsRow row =
          C::kMostTiles == 1 ? only_row_ : shared_.rows[kTiles == 2 ? tile + second() : tile];
      float sum = kTiles == 2 ? trade(wholes[0], wholes[1], 2)
                              : wholes[0] + __shfl_xor_sync(~0U, wholes[0], 2);
      if (C::kMostTiles > 1 && kTiles == C::kTiles && params_.plan.row_tiles > 1) {
        if constexpr (kTiles == 2) sum += __shfl_xor_sync(~0U, sum, 2);
        sum += carried_;
        carried_ = row.start < 0 ? sum : 0;
      }
      store(row, sum, kTiles == 2 || second() == 0);
    }
  }

  static __device__ float whole(const float (&low)[2], const float (&high)[2]) {
    return trade(low[0] + high[0], low[1] + high[1], 1);
  }

  static __device__ float trade_both(const float (&first)[2], const float (&second)[2]) {
    return trade(trade(first[0], first[1], 1), trade(second[0], second[1], 1), 2);
  }

  // Of two values, a thread keeps the one that `bit` of its lane names, and adds its partner's.
  static __device__ float trade(float first, float second, int bit) {
    const bool is_second = (threadIdx.x & bit) != 0;
    return (is_second ? second : first) + __shfl_xor_sync(~0U, is_second ? first : second, bit);
  }

  __device__ void store(LogitsRow row, float sum, bool is_owner = true) const {
    store_if(is_owner && static_cast<uint32_t>(position_ - row.start) < row.count,
             row.out + position_, exists_ != 0 ? sum * scale_ : -INFINITY);
  }

  const LogitsParams& params_;
  LogitsStorage<C>& shared_;
  int warpgroup_;
  int half_;  // of a page, that the warp's keys lie in
  int turn_;  // pages that other warpgroups take first
  RingPosition<C::kDepth> at_;
  int own_key_ = held(key() + threadIdx.x % 2 * 8);
  // Where in a page the thread reads first.
  int offset_ =
      held(C::kOperand == indexer::Operand::kE4m3
               ? shared_tile::byte_offset(first_key() + lane_index() % 16, lane_index() / 16 * 16)
               : C::Key::offset_of(key()));
  float carried_ = 0;   // from the row's earlier tiles
  LogitsRow only_row_;  // if there is just one tile
  float4 only_weights_[4];

  RingPosition<C::kDepth> held_[C::kPages];
  uint32_t a_[C::kPages][C::kSteps][4];
  int position_;  // of the key whose logits the thread stores
  float scale_;
  int exists_;
};

}  // namespace blockscale::gpu::sm90
