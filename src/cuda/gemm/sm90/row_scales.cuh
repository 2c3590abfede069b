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
  __device__ explicit RowScaleReader(const RowScaleSource& source)
      : params_(source.params), column_(source.first_column + lane_index() % 4 * kScaleBoxColumns) {
    const Fp8View& weight = params_.fp8_weight;
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = source.work.row + source.me.warp * 16 + lane_index() / 4 + 8 * r;
      rows_[r] = params_.weight_scales.row(
          source.work.group, scale_row_of(weight, smaller(row, static_cast<int>(weight.rows) - 1)));
    }
    fetch();
    prefetch(source.first_column + source.columns);
  }

  __device__ void next_box() {
    box_ = (box_ + 1) % 4;
    if (box_ != 0) return;
    uint32_t exponents[2] = {kLeastExponent, kLeastExponent};
    BS_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      float& scale = scales_[i % 2][i / 2];
      scale = scale_to_float(params_.weight_scales.type, bits_[i % 2][i / 2]);
      exponents[i % 2] = larger(exponents[i % 2], float_bits(scale) & kInfinityBits);
    }
    fetch();
    if constexpr (kIsRelative) {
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
  static constexpr uint32_t kLeastExponent = 1 << 23;
  static constexpr uint32_t kOneSquared = 254 << 23;  // less a power of two's bits, its inverse's

  __device__ float2 shared(float first, float second) const {
    return {__shfl_sync(~0U, first, box_, 4), __shfl_sync(~0U, second, box_, 4)};
  }

  // Blocks beyond K multiply zeros, so they take any scale.
  __device__ int64_t offset_of(int column) const {
    const int last = static_cast<int>(params_.fp8_weight.columns) - 1;
    return (smaller(column, last) >> column_shift(params_.fp8_weight)) *
           params_.weight_scales.column_stride;
  }

  __device__ void fetch() {
    BS_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      const int64_t offset = offset_of(column_ + b * (kScaleBoxColumns / kBlocks));
      BS_UNROLL
      for (int r = 0; r < 2; ++r)
        bits_[r][b] = load_scale_bits(params_.weight_scales.type, rows_[r] + offset);
    }
    column_ += 4 * kScaleBoxColumns;
  }

  // Behind the weights' own loads, a miss takes longer than four boxes.
  __device__ void prefetch(int end) const {
    if (!params_.reads_weights_once) return;
#pragma unroll 1
    for (int column = column_; column < end; column += 4 * kScaleBoxColumns) {
      BS_UNROLL
      for (const char* row : rows_) prefetch_to_l2(row + offset_of(column));
    }
  }

  const GemmParams& params_;
  const char* rows_[2];
  int column_;  // of the lane's next fetch
  int box_ = 3;
  bool has_units_ = false;
  uint32_t bits_[2][kBlocks];
  float scales_[2][kBlocks] = {};
  float units_[2] = {};
};

}  // namespace blockscale::gpu::sm90
