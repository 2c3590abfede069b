// Makes a token's queries the B operand of the narrow kernel's first product.
#pragma once

#include "cuda/attention/sm90/narrow_memory.cuh"

namespace blockscale::gpu::sm90 {

// A worker takes two heads, as far as they go. Beside codes, a strip of a head is float16.
template <int kHeads>
class NarrowQuery {
 public:
  __device__ NarrowQuery(const AttentionParams& params, NarrowMemory<kHeads>& memory, int warp)
      : params_(params), memory_(memory), warp_(warp) {}

  // Heads that do not exist become zeros.
  __device__ void request(const Unit& unit) const {
    if (!has_heads()) return;
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = 2 * warp_ + i / 2;
      const uint16_t* head = query_of(params_.problem, unit.token, unit.first_head + row);
      gather_or_zero(&memory_.query[strip(i % 2)].chunk(row, lane_ % 8),
                     head + 8 * (i % 2 * kWarpThreads + lane_), row < unit.heads);
    }
    commit_copies();
  }

  // All workers call this. A lane takes one step's columns in each half of a head.
  __device__ void prepare(const Rotation& rotation) const {
    if (has_heads()) {
      angles()[lane_] = rotation.own_angle();
      wait_for_copies<0>();
      __syncwarp();
      prepare_head(2 * warp_ + lane_ / 4 % 2);
    }
    wait_for_workers();
  }

 private:
  static constexpr int kPairs = kStepValues / 2;
  using Pairs = uint32_t[kPairs];

  __device__ bool has_heads() const { return kHeads == 2 * kWorkers || 2 * warp_ < kHeads; }
  __device__ float2* angles() const { return memory_.angles[warp_]; }
  __device__ int strip(int half) const { return half * kStrips / 2 + lane_ / 8; }
  __device__ bool is_rotary(int half) const { return half == 1 && strip(1) == kStrips - 1; }

  __device__ void prepare_head(int row) const {
    const auto chunk = [&](int half, int i) -> uint4& {
      return memory_.query[strip(half)].chunk(row, lane_ % 4 * 2 + i);
    };
    Pairs pairs[2];
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint4 four = chunk(i / 2, i % 2);
      memcpy(&pairs[i / 2][i % 2 * 4], &four, sizeof(four));
    }
    if (params_.problem.prepare_q) normalize_and_rotate(pairs);
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      Pairs& own = pairs[half];
      const float factor = params_.log2_scale * to_fp16(own, !is_rotary(half));
      if (lane_ % 4 == 0) memory_.query_factors[strip(half)][row] = factor;
      if (is_rotary(half)) {
        chunk(half, 0) = {own[0], own[1], own[2], own[3]};
        chunk(half, 1) = {own[4], own[5], own[6], own[7]};
      } else {
        // A lane gets four neighbouring codes, as K = 2 i, 2 i + 1, 2 i + 8 and 2 i + 9.
        chunk(half, 0) = {own[0], own[2], own[4], own[6]};
        chunk(half, 1) = {own[1], own[3], own[5], own[7]};
      }
    }
  }

  __device__ void normalize_and_rotate(Pairs (&pairs)[2]) const {
    float2 squares = {};
    BS_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const float2 two = unpack_pair(pairs[i / kPairs][i % kPairs]);
      squares = {fmaf(two.x, two.x, squares.x), fmaf(two.y, two.y, squares.y)};
    }
    const float sum = sum_over<4, 8>(sum_over<4>(squares.x + squares.y));
    const float factor = rsqrtf(sum * (1.0F / attention::kEntrySize) + params_.problem.norm_eps);
    BS_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      uint32_t& pair = pairs[i / kPairs][i % kPairs];
      float2 two = unpack_pair(pair);
      two = {two.x * factor, two.y * factor};
      if (i >= kPairs) {
        const float2 angle = angles()[lane_ % 4 * kPairs + i % kPairs];
        if (is_rotary(1)) attention::rotate(two.x, two.y, angle.x, angle.y);
      }
      pair = bf16_pair(two.x, two.y);
    }
  }

  // A power of two first brings the strip's largest value to about 200. Returns its inverse.
  static __device__ float to_fp16(Pairs& pairs, bool converts) {
    constexpr uint32_t kTarget = 7;
    const uint32_t exponent = smaller(larger(amax_over<4>(pairs) >> 23, 4 * kTarget), 254U);
    if (!converts) return 1;
    const float multiplier = bits_float((254 + kTarget - exponent) << 23);
    BS_UNROLL
    for (uint32_t& pair : pairs) {
      const float2 two = unpack_pair(pair);
      pair = fp16_pair(two.x * multiplier, two.y * multiplier);
    }
    return bits_float((exponent - kTarget) << 23);
  }

  const AttentionParams& params_;
  NarrowMemory<kHeads>& memory_;
  const int warp_;
  const int lane_ = fresh_lane();
};

}  // namespace blockscale::gpu::sm90
