// Stores the wide kernel's results from the layout of its sums.
#pragma once

#include "cuda/attention/sm90/wide_memory.cuh"

namespace blockscale::gpu::sm90 {

// A quarter of eight heads, which a warp stores. A lane has head lane / 4, and of each 8 columns
// the pair lane % 4. They pass through shared memory, so that each lane stores 16 bytes.
class OutgoingQuarter {
 public:
  // `sums` has a pair in every four values.
  __device__ OutgoingQuarter(OutgoingRows& rows, const float* sums) : rows_(rows) {
    BS_UNROLL
    for (int i = 0; i < kPairs; ++i) pairs_[i] = bf16_pair(sums[4 * i], sums[4 * i + 1]);
  }

  __device__ void store(const attention::SparseOut& result, int token, int first_head,
                        int column) const {
    if (result.out.data != nullptr) store_values(result.out, token, first_head, column);
    if (result.fp8.codes != nullptr)
      store_codes(result.fp8, token, first_head * attention::kEntrySize + column);
  }

 private:
  static constexpr int kPairs = kQuarterColumns / 8;

  // Each word of the lanes of a head becomes a chunk of its row.
  template <int kWords>
  __device__ void pass(const uint32_t (&words)[kWords], uint4 (&chunks)[kWords / 4]) const {
    BS_UNROLL
    for (int i = 0; i < kWords; i += 4) {
      const uint32_t four[4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      store_matrices(&rows_[lane_ % 8][i + lane_ / 8], four);
    }
    __syncwarp();
    BS_UNROLL
    for (int i = 0; i < kWords / 4; ++i)
      chunks[i] = rows_[i * kWarpThreads / kWords + lane_ / kWords][lane_ % kWords];
    __syncwarp();
  }

  __device__ void store_values(const attention::MutableHeadsView& out, int token, int first_head,
                               int column) const {
    uint4 chunks[4];
    pass(pairs_, chunks);
    uint16_t* first = static_cast<uint16_t*>(out.data) + token * out.token_stride +
                      (first_head + lane_ / 16) * out.head_stride + column + lane_ % 16 * 8;
    BS_UNROLL
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<uint4*>(first + 2 * i * out.head_stride) = chunks[i];
  }

  __device__ void store_codes(const MutableFp8View& fp8, int token, int place) const {
    const InputScale scale = input_scale(amax_over<4>(pairs_));
    if (lane_ % 4 == 0) store_scale(fp8, token, place + lane_ / 4 * attention::kEntrySize, scale);
    uint32_t words[kPairs / 2];
    BS_UNROLL
    for (int i = 0; i < kPairs / 2; ++i)
      words[i] = encode_pairs(pairs_[2 * i], pairs_[2 * i + 1], scale);
    uint4 chunks[2];
    pass(words, chunks);
    uint8_t* first = fp8.codes + token * fp8.code_row_stride +
                     (place + lane_ / 8 * attention::kEntrySize + lane_ % 8 * 16);
    BS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto [x, y, z, w] = chunks[i];
      *reinterpret_cast<uint4*>(first + 4 * i * attention::kEntrySize) = {
          pick_bytes(x, y, 0x5410), pick_bytes(z, w, 0x5410), pick_bytes(x, y, 0x7632),
          pick_bytes(z, w, 0x7632)};
    }
  }

  OutgoingRows& rows_;
  const int lane_ = fresh_lane();
  uint32_t pairs_[kPairs];
};

}  // namespace blockscale::gpu::sm90
