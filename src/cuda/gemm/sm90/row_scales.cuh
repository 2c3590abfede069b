// The block scales of a consumer thread's two weight rows, where rows have scales of their own.
//
// Consumers load them straight into registers, in any strides and of either type. The four lanes
// that share two rows each fetch one box of 128 columns, four boxes before its turn.
#pragma once

#include "cuda/gemm/sm90/loader.cuh"
#include "cuda/sm90/token_scales.cuh"

namespace blockscale::gpu::sm90 {

inline constexpr int kScaleBoxColumns = 128;

struct RowScaleSource {
  const GemmParams& params;
  const Work& work;
  Consumer me;
  int first_column;
  int columns;
};

// A box has kBlocks scales. Under kIsRelative, sums are taken before a token's scale is known. So
// that those can neither overflow nor vanish, unusual scales come divided by a power of two.
template <int kBlocks, bool kIsRelative = false>
class RowScaleReader {
 public:
  __device__ explicit RowScaleReader(const RowScaleSource& source) : params_(source.params) {
    const Fp8View& weight = params_.fp8_weight;
    const int column = source.first_column + lane_index() % 4 * kScaleBoxColumns;
    left_ = static_cast<int>(weight.columns) - column;
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = source.work.row + source.me.warp * 16 + lane_index() / 4 + 8 * r;
      rows_[r] = params_.weight_scales.row(
                     source.work.group,
                     scale_row_of(weight, smaller(row, static_cast<int>(weight.rows) - 1))) +
                 column / kScaleBoxColumns * box_stride();
    }
    is_float() ? fetch<ScaleType::kFloat32>() : fetch<ScaleType::kE8m0>();
    prefetch(smaller(left_, source.first_column + source.columns - column - kRoundColumns));
  }

  // A lone warp takes a nanosecond or two for each instruction here, and more for a branch.
  __device__ void next_box() {
    box_ = (box_ + 1) & 3;
    if (box_ != 0) return;
    is_float() ? refill<ScaleType::kFloat32>() : refill<ScaleType::kE8m0>();
    if constexpr (kIsRelative) {
      uint32_t exponents[2] = {kLeastExponent, kLeastExponent};
      BS_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i)
        exponents[i % 2] =
            larger(exponents[i % 2], float_bits(scales_[i % 2][i / 2]) & kInfinityBits);
      has_units_ = __any_sync(~0U, smaller(exponents[0], exponents[1]) < float_bits(0x1p-60F) ||
                                       larger(exponents[0], exponents[1]) > float_bits(0x1p60F));
      if (!has_units_) return;
      BS_UNROLL
      for (int r = 0; r < 2; ++r) {
        const uint32_t exponent = smaller(exponents[r], kOneSquared - kLeastExponent);
        units_[r] = bits_float(exponent);
        BS_UNROLL
        for (float& scale : scales_[r]) scale *= bits_float(kOneSquared - exponent);
      }
    }
  }

  __device__ bool has_units() const { return has_units_; }
  __device__ float2 of_block(int block) const {
    return shared(scales_[0][block], scales_[1][block]);
  }
  __device__ float2 unit() const { return shared(units_[0], units_[1]); }

 private:
  static constexpr int kRoundColumns = 4 * kScaleBoxColumns;
  static constexpr uint32_t kLeastExponent = 1 << 23;
  static constexpr uint32_t kOneSquared = 254 << 23;  // less a power of two's bits, its inverse's

  __device__ float2 shared(float first, float second) const {
    return {__shfl_sync(~0U, first, box_, 4), __shfl_sync(~0U, second, box_, 4)};
  }

  __device__ bool is_float() const { return params_.weight_scales.type == ScaleType::kFloat32; }
  __device__ bool is_fine() const { return kBlocks > 1 && params_.fp8_weight.block_columns == 32; }
  __device__ int64_t box_stride() const {
    return params_.weight_scales.column_stride * (is_fine() ? 4 : 1);
  }

  // Blocks beyond K multiply zeros, and get bits of zero.
  template <ScaleType kType>
  __device__ void fetch() {
    const int64_t stride = is_fine() ? params_.weight_scales.column_stride : 0;
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      BS_UNROLL
      for (int b = 0; b < kBlocks; ++b) {
        bits_[r][b] = 0;
        (kType == ScaleType::kFloat32 ? load_word_if : load_byte_if)(
            b * 32 < left_, rows_[r] + b * stride, bits_[r][b]);
      }
      rows_[r] += 4 * box_stride();
    }
    left_ -= kRoundColumns;
  }

  template <ScaleType kType>
  __device__ void refill() {
    BS_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const uint32_t bits = bits_[i % 2][i / 2];
      // The least E8M0 is subnormal, and infinity times zero makes the last one NaN.
      const float power = bits_float(larger(bits << 23, kLeastExponent / 2));
      scales_[i % 2][i / 2] =
          kType == ScaleType::kFloat32 ? bits_float(bits) : fmaf(power, 0, power);
    }
    fetch<kType>();
  }

  // Behind the weights' own loads, a miss takes longer than four boxes.
  __device__ void prefetch(int columns) const {
    if (!params_.reads_weights_once) return;
#pragma unroll 1
    for (int64_t offset = 0; columns > 0; columns -= kRoundColumns, offset += 4 * box_stride()) {
      BS_UNROLL
      for (const char* row : rows_) prefetch_to_l2(row + offset);
    }
  }

  const GemmParams& params_;
  const char* rows_[2];  // at the lane's next fetch
  int left_;             // columns from there on
  int box_ = 3;
  bool has_units_ = false;
  uint32_t bits_[2][kBlocks];
  float scales_[2][kBlocks] = {};
  float units_[2] = {};
};

}  // namespace blockscale::gpu::sm90
