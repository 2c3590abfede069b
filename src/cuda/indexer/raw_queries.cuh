// What the kernels for ragged tokens share: how a thread reads a token, and a chunk of its query.
#pragma once

#include "core/indexer/ragged.h"
#include "cuda/device/encode.cuh"

namespace blockscale::gpu {

inline constexpr int kLineNumbers = 32;  // of 32 bits, in a line of the L2

// 16 values of a head, from `first` on. Unless `exists` they are zeros, and nothing is read.
class QueryChunk {
 public:
  QueryChunk() = default;

  __device__ __forceinline__ QueryChunk(bool exists, const uint16_t* head, const float* turns,
                                        int first)
      : is_rotary_(first >= indexer::kPlainValues) {
    const float* cosines = turns + (first - indexer::kPlainValues) / 2;
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      pairs_[half] = load_or_zero(exists, head + first + 8 * half);
      cosines_[half] = load_or_zero(exists && is_rotary_, cosines + 4 * half);
      sines_[half] =
          load_or_zero(exists && is_rotary_, cosines + attention::kRotaryPairs + 4 * half);
    }
  }

  __device__ __forceinline__ void rotated(float (&values)[kChunk]) const {
    BS_UNROLL
    for (int i = 0; i < kChunk / 2; ++i) {
      values[2 * i] = bits_float(word(pairs_, i) << 16);
      values[2 * i + 1] = bits_float(word(pairs_, i) & 0xFFFF0000);
    }
    if (!is_rotary_) return;
    BS_UNROLL
    for (int i = 0; i < kChunk / 2; ++i) {
      indexer::rotate_query(values[2 * i], values[2 * i + 1], bits_float(word(cosines_, i)),
                            bits_float(word(sines_, i)));
    }
  }

 private:
  static __device__ __forceinline__ uint32_t word(const uint4 (&eight)[2], int i) {
    const uint4& four = eight[i / 4];
    return i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
  }

  bool is_rotary_;
  uint4 pairs_[2];
  uint4 cosines_[2];
  uint4 sines_[2];
};

// The low word of a token's number, or with `is_top` the one that holds its sign.
__device__ __forceinline__ const int* word_of(const IdView& ids, int token, bool is_top = false) {
  const int is_wide = ids.type == IdType::kInt64;
  return static_cast<const int*>(ids.data) + (token * ids.row_stride << is_wide) +
         (is_top ? is_wide : 0);
}

// RaggedRows::place_of() without branches, behind which each load would wait for the last one. What
// is absent is read from the positions, where a negative one means the same as padding.
//
// Before the prior kernel has ended, reads have to pass the L1, which would keep stale values.
template <bool kIsEarly = false>
__device__ __forceinline__ indexer::TokenPlace load_token(const indexer::RaggedRows& rows,
                                                          int row) {
  const auto read = [](const int* word) { return kIsEarly ? __ldcg(word) : *word; };
  const auto& [positions, requests, window_slots] = rows.tokens;
  const int token = rows.first + row;
  const int* low_word = word_of(positions, token);
  const int* top_word = word_of(positions, token, true);
  const int low = read(low_word);
  const int top = read(top_word);
  const int request = read(requests != nullptr ? requests + token : low_word);
  const int slot =
      read(window_slots.data != nullptr ? word_of(window_slots, token, true) : top_word);
  const uint64_t wide = static_cast<uint64_t>(top) << 32 | static_cast<uint32_t>(low);
  return {positions.type == IdType::kInt64 ? static_cast<int64_t>(wide) : low,
          requests != nullptr ? request : token, slot < 0};
}

__device__ __forceinline__ void prefetch_token(const indexer::RaggedRows& rows, int row) {
  const attention::Tokens& tokens = rows.tokens;
  const int token = rows.first + row;
  prefetch_to_l2(word_of(tokens.positions, token));
  if (tokens.requests != nullptr) prefetch_to_l2(tokens.requests + token);
  if (tokens.window_slots.data != nullptr) prefetch_to_l2(word_of(tokens.window_slots, token));
}

}  // namespace blockscale::gpu
