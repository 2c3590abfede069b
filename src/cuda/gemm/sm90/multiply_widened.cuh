// The main loop for FP8 weights and a bfloat16 x. Codes are widened in registers, 32 columns while
// the tensor cores multiply the 32 before.
//
// A block scale is a power of two times a mantissa. The power goes into the widened codes, which
// stay exact. The sums are kept in units of the current block's mantissa, and change units between
// blocks. So there is only one set of sums, and under E8M0 scales nothing interrupts the products.
#pragma once

#include <cuda_fp8.h>

#include "cuda/device/pairs.cuh"
#include "cuda/gemm/sm90/row_scales.cuh"

namespace blockscale::gpu::sm90 {

// Two steps of a warpgroup's A operand, as codes or as bfloat16.
struct WidenedBatch {
  uint32_t steps[2][4];

  // Of a thread's first code, in a swizzled box whose rows have that many bytes.
  template <int kRowBytes>
  static __device__ int place_of(Consumer me) {
    const int row = me.warp * 16 + lane_index() / 4;
    return row * kRowBytes + row % 8 * kRowBytes / 128 * 16 + lane_index() % 4 * 2;
  }

  template <int kRowBytes>
  static __device__ WidenedBatch read(const uint8_t* box, int place, int batch) {
    WidenedBatch codes;
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint8_t* step = box + (place ^ (batch * 2 + i / 4) * 16);
      codes.steps[i / 4][i % 4] =
          *reinterpret_cast<const uint16_t*>(step + i % 2 * 8 * kRowBytes + i % 4 / 2 * 8);
    }
    return codes;
  }

  // `powers` has one for each of the thread's rows.
  __device__ void widen_from(const WidenedBatch& codes, __nv_bfloat162 powers) {
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      const auto pair = static_cast<__nv_fp8x2_storage_t>(codes.steps[i / 4][i % 4]);
      const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
      reinterpret_cast<__nv_bfloat162&>(steps[i / 4][i % 4]) =
          __hmul2(__float22bfloat162_rn(values),
                  i % 2 == 0 ? __low2bfloat162(powers) : __high2bfloat162(powers));
    }
    pin(steps[0]);
    pin(steps[1]);
  }
};

// The unit of one row's sums.
class Mantissa {
 public:
  // Moves on to that scale's, and leaves its power of two. Returns the factor for the sums so far.
  // Zero, subnormal and non-finite scales have a mantissa of 1.
  __device__ float take_from(float& scale) {
    constexpr uint32_t kFraction = (1 << 23) - 1;
    const bool is_normal = fabsf(scale) >= 0x1p-126F && fabsf(scale) < INFINITY;
    const uint32_t fraction = is_normal ? float_bits(scale) & kFraction : 0;
    scale = bits_float(float_bits(scale) ^ fraction);
    const float before = value_;
    value_ = bits_float(float_bits(1.0F) | fraction);
    const float inverse = __fdividef(1, value_);
    const float estimate = before * inverse;
    return fmaf(fmaf(-estimate, value_, before), inverse, estimate);
  }

  __device__ float value() const { return value_; }

 private:
  float value_ = 1;
};

template <int kCount>
__device__ __forceinline__ void scale_rows(float (&sums)[kCount], float2 factors) {
  wgmma_wait<0>();
  pin(sums);
  BS_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= of_sum(factors, i);
  pin(sums);
}

// 128 columns have kBlocks scales.
template <int kBlocks, bool kHasMantissas, class C>
__device__ __forceinline__ void multiply_widened(SharedStorage<C>& shared, Consumer me,
                                                 RingPosition<C::kStages>& position,
                                                 const RowScaleSource& source,
                                                 typename C::Sums& sums) {
  constexpr int kRowBytes = C::kWeightRowBytes;
  constexpr int kBoxBatches = kRowBytes / 32;
  constexpr int kStageBatches = C::kStageK / 32;
  constexpr int kBatches = larger(kStageBatches, 4);
  // Narrow tiles would spend much of their time between two batches.
  constexpr int kTogether = C::kWidth > 160 || (kHasMantissas && kBlocks == 4) ? 1 : 2;
  constexpr int kPowers = smaller(kBlocks, kTogether);
  const int place = WidenedBatch::place_of<kRowBytes>(me);
  const auto read = [&](int batch) {
    return WidenedBatch::read<kRowBytes>(shared.weights[position.slot][batch / kBoxBatches], place,
                                         batch % kBoxBatches);
  };
  RowScaleReader<kBlocks> rows(source);
  Mantissa units[2];
  WidenedBatch codes[kTogether];
  WidenedBatch operands[2][kTogether];
  __nv_bfloat162 powers[kPowers];
  const auto release_prior = [&] {
    release_stage(shared, (position.slot == 0 ? C::kStages : position.slot) - 1);
  };
  int left = source.columns;
#pragma unroll 1
  do {
    BS_UNROLL
    for (int first = 0; first < kBatches; first += kTogether) {
      const int in_stage = first % kStageBatches;
      const bool ends_stage = in_stage + kTogether == kStageBatches;
      auto& operand = operands[first / kTogether % 2];
      if (first % 4 == 0) rows.next_box();
      const bool starts_block = kBlocks == 4 || first % 4 == 0;
      float2 factors = {};
      BS_UNROLL
      for (int n = 0; n < (starts_block ? kPowers : 0); ++n) {
        float2 scales = rows.of_block((first + n) % kBlocks);
        if (kHasMantissas) factors = {units[0].take_from(scales.x), units[1].take_from(scales.y)};
        powers[n] = __float22bfloat162_rn(scales);
      }
      if (in_stage == 0) shared.stage_ring.wait_until_full(position);
      BS_UNROLL
      for (int n = 0; n < kTogether; ++n) {
        const WidenedBatch current = in_stage == 0 ? read(n) : codes[n];
        if (!ends_stage) codes[n] = read(in_stage + kTogether + n);
        operand[n].widen_from(current, powers[n % kPowers]);
      }
      if (kHasMantissas && starts_block) scale_rows(sums[0], factors);
      const uint64_t x = describe(shared.x, position.slot, in_stage / 2 * C::kTokens);
      wgmma_fence();
      BS_UNROLL
      for (int step = 0; step < 2 * kTogether; ++step) {
        wgmma_bf16(sums[0], operand[step / 2].steps[step % 2],
                   x + (in_stage % 2 * 2 + step) * kStepBytes / 16, true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (in_stage == 0 && (first > 0 || left != source.columns)) release_prior();
      if (ends_stage) position.advance();
    }
  } while ((left -= kBatches * 32) > 0);
  wgmma_wait<0>();
  release_prior();
  pin(sums[0]);
  if (kHasMantissas) scale_rows(sums[0], {units[0].value(), units[1].value()});
}

template <class C>
__device__ __forceinline__ void multiply_widened(SharedStorage<C>& shared, Consumer me,
                                                 RingPosition<C::kStages>& position,
                                                 const RowScaleSource& source,
                                                 typename C::Sums& sums) {
  const Fp8View& weight = source.params.fp8_weight;
  if (weight.scale_type == ScaleType::kE8m0) {
    weight.block_columns == 32 ? multiply_widened<4, false>(shared, me, position, source, sums)
                               : multiply_widened<1, false>(shared, me, position, source, sums);
  } else {
    weight.block_columns == 32 ? multiply_widened<4, true>(shared, me, position, source, sums)
                               : multiply_widened<1, true>(shared, me, position, source, sums);
  }
}

}  // namespace blockscale::gpu::sm90
