// The narrow kernel's two products. In both, entries are the A operand and are decoded in
// registers, and scales multiply something smaller than the codes.
#pragma once

#include "cuda/attention/sm90/narrow_memory.cuh"

namespace blockscale::gpu::sm90 {

// A warp scores a group of entries over half of the strips. A lane gets the pair of entries
// lane / 4, and of each 8 heads the pair lane % 4. Codes become float16 in one instruction.
template <int kHeads>
class GroupScorer {
 public:
  __device__ GroupScorer(NarrowMemory<kHeads>& memory, int warp)
      : memory_(memory), warp_(warp), group_(warp % kGroups), half_(warp / kGroups) {
    if constexpr (kHoldsQuery) {
      BS_UNROLL
      for (int i = 0; i < 2 * kHalfStrips; ++i)
        read_query(i / 2, i % 2 * 2, 0, query_[i / 2][i % 2]);
    }
  }

  __device__ void score(int stage) const {
    const uint32_t scales = convert_scales(stage);
    const int entry = group_ * kGroupEntries + lane_ % 8 * 2 + lane_ / 8 % 2;
    const uint8_t* first = memory_.rows[stage].bytes + half_ * kHalfStrips * kStripColumns;
    const uint8_t* const starts[2] = {first + EntryRows::offset(entry, lane_ / 16),
                                      first + EntryRows::offset(entry, lane_ / 16 + 2)};
    Sums shares = {};
    BS_UNROLL
    for (int i = 0; i < kHalfStrips; ++i) {
      Sums products = {};
      if (i == kHalfStrips - 1 && half_ == 1) {
        multiply_rotary(starts, products);
      } else {
        multiply_codes(starts, i, products);
      }
      const float2 scale = unpack_pair(__shfl_sync(~0U, scales, i, 4));
      BS_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        const auto factor = reinterpret_cast<const float2&>(
            memory_.query_factors[half_ * kHalfStrips + i][first_head(octet)]);
        BS_UNROLL
        for (int j = 0; j < 4; ++j) {
          const float product = products[octet][j] * (j % 2 == 0 ? factor.x : factor.y);
          shares[octet][j] = fmaf(product, j < 2 ? scale.x : scale.y, shares[octet][j]);
        }
      }
    }
    BS_UNROLL
    for (int i = 0; i < 2 * kOctets; ++i) {
      float* row = memory_.scores[half_][first_head(i / 2) + i % 2];
      reinterpret_cast<float2*>(row)[own_pair()] = {shares[i / 2][i % 2], shares[i / 2][i % 2 + 2]};
    }
  }

 private:
  static constexpr int kOctets = kHeads / kOctet;
  static constexpr int kHalfStrips = kStrips / 2;
  static constexpr bool kHoldsQuery = kOctets == 1;  // in registers
  using Sums = float[kOctets][4];

  __device__ int first_head(int octet) const { return octet * kOctet + lane_ % 4 * 2; }
  __device__ int own_pair() const { return group_ * kGroupEntries / 2 + lane_ / 4; }

  // Returns those of the lane's entries in strip lane % 4 of the half.
  __device__ uint32_t convert_scales(int stage) const {
    const auto* words =
        reinterpret_cast<const uint32_t*>(memory_.headers[stage].scales) + 4 * own_pair() + half_;
    const int strip = half_ * kHalfStrips + lane_ % 4;
    const uint32_t bytes =
        strip < attention::kScales ? byte_pair(words[0], words[2], lane_ % 4) : twice(127);
    const uint32_t pair = scale_pair(bytes);
    TileScales& scales = memory_.scales[stage];
    scales.pairs[strip][own_pair() % 4][own_pair() / 4] = pair;
    const bool has_large = __any_sync(~0U, large_marks(bytes) != 0) != 0;
    if (lane_ == 0) scales.has_large[warp_] = has_large;
    return pair;
  }

  // For two steps of the half's strip i.
  __device__ void read_query(int i, int first_step, int octet, uint32_t (&b)[4]) const {
    auto& rows = memory_.query[half_ * kHalfStrips + i];
    load_matrices(b, &rows.chunk(octet * kOctet + lane_ % 8, 2 * first_step + lane_ / 8));
  }

  __device__ void get_query(int i, int first_step, int octet, uint32_t (&b)[4]) const {
    if constexpr (kHoldsQuery) {
      BS_UNROLL
      for (int j = 0; j < 4; ++j) b[j] = query_[i][first_step / 2][j];
    } else {
      read_query(i, first_step, octet, b);
    }
  }

  __device__ void multiply_codes(const uint8_t* const (&starts)[2], int i, Sums& products) const {
    BS_UNROLL
    for (int step = 0; step < kStripSteps; step += 2) {
      uint32_t words[4];
      load_matrices(words, starts[step / 2] + i * kStripColumns);
      uint32_t a[2][4];
      BS_UNROLL
      for (int j = 0; j < 4; ++j) {
        const uint2 pairs = e4m3_to_fp16(words[j]);
        a[j / 2][j % 2] = pairs.x;
        a[j / 2][j % 2 + 2] = pairs.y;
      }
      BS_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        uint32_t b[4];
        get_query(i, step, octet, b);
        mma_fp16(products[octet], a[0], b[0], b[1]);
        mma_fp16(products[octet], a[1], b[2], b[3]);
      }
    }
  }

  __device__ void multiply_rotary(const uint8_t* const (&starts)[2], Sums& products) const {
    BS_UNROLL
    for (int step = 0; step < kStripSteps; step += 2) {
      uint32_t a[2][4];
      BS_UNROLL
      for (int j = 0; j < 2; ++j)
        load_matrices(a[j], starts[j] + (kHalfStrips - 1 + step / 2) * kStripColumns);
      BS_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        uint32_t b[4];
        get_query(kHalfStrips - 1, step, octet, b);
        mma_bf16(products[octet], a[0], b[0], b[1]);
        mma_bf16(products[octet], a[1], b[2], b[3]);
      }
    }
  }

  NarrowMemory<kHeads>& memory_;
  const int warp_;
  const int group_;
  const int half_;
  const int lane_ = lane_index();
  uint32_t query_[kHalfStrips][2][4];
};

// A warp sums one strip. Of each step's 16 columns a lane has two, and of each 8 heads the pair
// lane % 4. Codes become bfloat16, which has the range for a weight times a scale.
template <int kHeads>
class StripSummer {
 public:
  __device__ StripSummer(NarrowMemory<kHeads>& memory, int strip)
      : memory_(memory), strip_(strip) {}

  __device__ void add(int stage) {
    const auto marks = reinterpret_cast<const uint2&>(memory_.scales[stage].has_large);
    BS_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) {
      const auto decay = reinterpret_cast<const float2*>(memory_.decays)[4 * octet + lane_ % 4];
      BS_UNROLL
      for (int i = 0; i < 4 * kStripSteps; ++i)
        sums_[i / 4][octet][i % 4] *= i % 2 == 0 ? decay.x : decay.y;
    }
    if (is_rotary()) {
      add_rotary(stage);
    } else if (uniform((marks.x | marks.y) != 0) != 0) {
      add_codes<true>(stage);
    } else {
      add_codes<false>(stage);
    }
  }

  __device__ void write(NarrowSums* rows) const {
    BS_UNROLL
    for (int i = 0; i < 2 * kOctets * kStripSteps; ++i) {
      const int step = i / 2 / kOctets;
      const int octet = i / 2 % kOctets;
      const float* first = &sums_[step][octet][i % 2];
      float* columns = &rows[octet * kOctet + lane_ % 4 * 2 + i % 2]
                            .values[strip_ * kStripColumns + step * kStepValues];
      if (is_rotary()) {
        columns[lane_ / 4] = first[0];
        columns[lane_ / 4 + 8] = first[2];
      } else {
        reinterpret_cast<float2*>(columns)[lane_ / 4] = {first[0], first[2]};
      }
    }
  }

 private:
  static constexpr int kOctets = kHeads / kOctet;
  using Weights = uint32_t[kOctets][4];  // of 32 entries

  __device__ bool is_rotary() const { return strip_ == attention::kScales; }

  __device__ void load_weights(int first_entry, Weights& b) const {
    BS_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) {
      load_matrices(b[octet], &memory_.weights.chunk(octet * kOctet + lane_ % 8,
                                                     first_entry / kOctet + lane_ / 8));
    }
  }

  __device__ void multiply(int step, const uint32_t (&a)[2][4], const Weights& b) {
    BS_UNROLL
    for (int i = 0; i < 2 * kOctets; ++i)
      mma_bf16(sums_[step][i / 2], a[i % 2], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
  }

  // The rows of A are first the even columns of a step, then the odd ones.
  template <bool kHasLarge>
  __device__ void add_codes(int stage) {
    const uint8_t* bytes = memory_.rows[stage].bytes + strip_ * kStripColumns;
    BS_UNROLL
    for (int first = 0; first < kTileEntries; first += kWarpThreads) {
      Weights b;
      load_weights(first, b);
      const auto four = reinterpret_cast<const uint4&>(
          memory_.scales[stage].pairs[strip_][lane_ % 4][first / kOctet]);
      const uint32_t scales[4] = {four.x, four.y, four.z, four.w};
      BS_UNROLL
      for (int i = 0; i < 4 * kOctets; ++i) {
        const uint32_t scale = kHasLarge ? scales[i % 4] : multiply_pairs(scales[i % 4], kMakeUp);
        b[i / 4][i % 4] = multiply_pairs(b[i / 4][i % 4], scale);
      }
      BS_UNROLL
      for (int step = 0; step < kStripSteps; ++step) {
        uint32_t words[4];
        load_matrix_columns(
            words, bytes + first * attention::kValueBytes + EntryRows::offset(lane_, step));
        uint32_t a[2][4];
        BS_UNROLL
        for (int i = 0; i < 8; ++i) {
          uint32_t& pair = a[i / 4][i % 4];
          pair = i % 2 == 0 ? small_pair<0, 2>(words[i / 2]) : small_pair<1, 3>(words[i / 2]);
          if constexpr (kHasLarge) pair = multiply_pairs(pair, kMakeUp);
        }
        multiply(step, a, b);
      }
    }
  }

  __device__ void add_rotary(int stage) {
    const uint8_t* bytes = memory_.rows[stage].bytes + attention::kCodes;
    const int entry = lane_ / 16 * kOctet + lane_ % 8;
    BS_UNROLL
    for (int first = 0; first < kTileEntries; first += kWarpThreads) {
      Weights b;
      load_weights(first, b);
      BS_UNROLL
      for (int step = 0; step < kStripSteps; ++step) {
        const uint8_t* start =
            bytes + step / 2 * 64 + EntryRows::offset(entry, step % 2 * 2 + lane_ / 8 % 2);
        uint32_t a[2][4];
        BS_UNROLL
        for (int i = 0; i < 2; ++i)
          load_matrix_columns(a[i], start + (first + i * kStepValues) * attention::kValueBytes);
        multiply(step, a, b);
      }
    }
  }

  NarrowMemory<kHeads>& memory_;
  const int strip_;
  const int lane_ = lane_index();
  float sums_[kStripSteps][kOctets][4] = {};
};

}  // namespace blockscale::gpu::sm90
