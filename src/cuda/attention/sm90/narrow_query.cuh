// The narrow kernel's queries, as the A operands of its first product.
#pragma once

#include "cuda/attention/sm90/results.cuh"

namespace blockscale::gpu::sm90 {

inline constexpr int kOctet = 8;  // heads
inline constexpr int kStripColumns = attention::kCodesPerScale;
inline constexpr int kStripSteps = kStripColumns / 16;
inline constexpr int kWarpStrips = kQuarterColumns / kStripColumns;

// Only the last strip of the last quarter is bfloat16.
__device__ __forceinline__ bool is_rotary(int quarter, int strip) {
  return strip == kWarpStrips - 1 && quarter == kQuarters - 1;
}

// One warp's quarter of the columns. A lane holds head lane / 4 of each octet.
//
// Beside codes, which become float16 in one instruction, a strip of a head is float16 too, after a
// power of two has brought its largest value to about 200.
template <int kOctets>
class NarrowQuery {
 public:
  __device__ NarrowQuery(const AttentionParams& params, const Unit& unit, int quarter)
      : quarter_(quarter) {
    const int lane = lane_index();
    for_each_strip([&](int strip, int octet) {
      const int head = smaller(octet * kOctet + lane / 4, unit.heads - 1);
      const auto* pairs = reinterpret_cast<const uint32_t*>(
          query_of(params.problem, unit.token, unit.first_head + head) +
          (quarter * kWarpStrips + strip) * kStripColumns);
      BS_UNROLL
      for (int i = 0; i < kPairs; ++i) pairs_[strip][octet][i] = pairs[pair_number(strip, i)];
    });
  }

  // The whole block calls this. `squares` is its shared memory.
  __device__ void prepare(const AttentionParams& params, const Rotation& rotation,
                          float (&squares)[kOctets * kOctet][kQuarters]) {
    if (params.problem.prepare_q) normalize_and_rotate(params.problem.norm_eps, rotation, squares);
    for_each_strip([&](int strip, int octet) {
      factors_[strip][octet] = params.log2_scale;
      if (!is_rotary(quarter_, strip)) factors_[strip][octet] *= to_fp16(pairs_[strip][octet]);
    });
  }

  // The operand's 16 rows are the two octets, or else one octet for each of the strips.
  __device__ void operand(int strip, int step, uint32_t (&a)[4]) const {
    BS_UNROLL
    for (int i = 0; i < 4; ++i)
      a[i] = (kOctets == 1 ? pairs_[i % 2][0] : pairs_[strip][i % 2 % kOctets])[2 * step + i / 2];
  }

  static __device__ constexpr int half_of(int strip, int octet) {
    return kOctets == 1 ? strip : octet;
  }

  // What turns a strip's product into its share of a score.
  __device__ float factor(int strip, int octet) const { return factors_[strip][octet]; }

 private:
  static constexpr int kPairs = 2 * kStripSteps;

  template <class Visit>
  static __device__ void for_each_strip(Visit visit) {
    BS_UNROLL
    for (int i = 0; i < kWarpStrips * kOctets; ++i) visit(i / kOctets, i % kOctets);
  }

  // Of the strip: the one that meets what ldmatrix gives this lane, a word of each 16 bytes.
  __device__ int pair_number(int strip, int i) const {
    const int lane = lane_index() % 4;
    return is_rotary(quarter_, strip) ? 4 * i + lane : i / 2 * 8 + 2 * lane + i % 2;
  }

  __device__ void normalize_and_rotate(float eps, const Rotation& rotation,
                                       float (&squares)[kOctets * kOctet][kQuarters]) {
    const int lane = lane_index();
    float sums[kOctets] = {};
    for_each_strip([&](int strip, int octet) {
      BS_UNROLL
      for (const uint32_t pair : pairs_[strip][octet]) {
        const float2 two = unpack_pair(pair);
        sums[octet] += fmaf(two.x, two.x, two.y * two.y);
      }
    });
    BS_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) {
      const float sum = sum_over<4>(sums[octet]);
      if (lane % 4 == 0) squares[octet * kOctet + lane / 4][quarter_] = sum;
    }
    __syncthreads();
    for_each_strip([&](int strip, int octet) {
      const float(&four)[kQuarters] = squares[octet * kOctet + lane / 4];
      const float sum = (four[0] + four[1]) + (four[2] + four[3]);
      const float factor = rsqrtf(sum * (1.0F / attention::kEntrySize) + eps);
      BS_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        float2 two = unpack_pair(pairs_[strip][octet][i]);
        two = {two.x * factor, two.y * factor};
        if (is_rotary(quarter_, strip)) {
          const int pair = pair_number(strip, i);
          attention::rotate(two.x, two.y, rotation.cosine(pair), rotation.sine(pair));
        }
        pairs_[strip][octet][i] = bf16_pair(two.x, two.y);
      }
    });
  }

  // Returns the power of two that restores the values.
  static __device__ float to_fp16(uint32_t (&pairs)[kPairs]) {
    constexpr uint32_t kTarget = 7;
    const uint32_t exponent = smaller(larger(amax_over<4>(pairs) >> 23, 4 * kTarget), 254U);
    const float multiplier = bits_float((254 + kTarget - exponent) << 23);
    BS_UNROLL
    for (uint32_t& pair : pairs) {
      const float2 two = unpack_pair(pair);
      pair = fp16_pair(two.x * multiplier, two.y * multiplier);
    }
    return bits_float((exponent - kTarget) << 23);
  }

  int quarter_;
  uint32_t pairs_[kWarpStrips][kOctets][kPairs];
  float factors_[kWarpStrips][kOctets];
};

}  // namespace blockscale::gpu::sm90
