// A strip is 128 neighbouring columns of an entry, of which each lane of a warp holds four. An
// entry has four strips and an index key one. The upper lanes of the last strip have the rotary
// values.
#pragma once

#include "core/attention/cache.h"
#include "core/attention/pool.h"
#include "core/indexer/problems.h"
#include "cuda/device/chunks.cuh"
#include "cuda/device/elementwise.cuh"

namespace blockscale::gpu::append {

using namespace blockscale::attention;

inline constexpr int kLaneValues = 4;
inline constexpr int kStripColumns = 32 * kLaneValues;
inline constexpr int kStrips = kEntrySize / kStripColumns;
inline constexpr int kHalfWarp = 16;
static_assert(kStripColumns == indexer::kKeySize && kHalfWarp * kLaneValues == kRotarySize &&
              kRotarySize == kCodesPerScale);

using Values = float[kLaneValues];

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

// The shuffle shows the compiler that a branch on this never splits a warp.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0);
}

__device__ __forceinline__ int column_in(int strip) {
  return strip * kStripColumns + lane() * kLaneValues;
}

// All types take the same two loads. Loads under opposite conditions would wait for each other.
__device__ __forceinline__ RawChunk<kLaneValues> fetch_strip(const MatrixView& view, int row,
                                                             int strip) {
  const auto* source = reinterpret_cast<const uint2*>(address<false>(view, row, column_in(strip)));
  const uint2 first = source[0];
  const uint2 second = source[view.dtype == DType::kFloat32 ? 1 : 0];
  return {{first.x, first.y, second.x, second.y}};
}

// Of a rotary lane's two pairs.
struct Angles {
  float2 cosines;
  float2 sines;
};

__device__ __forceinline__ Angles fetch_angles(const MatrixView& rope, int position) {
  const auto* pairs = reinterpret_cast<const float2*>(rope_row(rope, position));
  return {pairs[lane() % kHalfWarp], pairs[kHalfWarp + lane() % kHalfWarp]};
}

__device__ __forceinline__ void add_squares(Squares& squares, const Values& values) {
  BS_UNROLL
  for (const float value : values) squares.add(value);
}

__device__ __forceinline__ Squares over_warp(const Squares& squares) {
  return {warp_sum(squares.plain), warp_sum(squares.rescued)};
}

__device__ __forceinline__ void normalize_strip(Values& values, float inv_rms,
                                                const RawChunk<kLaneValues>& raw, DType dtype) {
  Values weights;
  raw.convert(dtype, weights);
  BS_UNROLL
  for (int i = 0; i < kLaneValues; ++i) values[i] = normalized(values[i], inv_rms, weights[i]);
}

__device__ __forceinline__ void rotate_strip(Values& values, const Angles& angles) {
  if (lane() < kHalfWarp) return;
  rotate_and_round(values[0], values[1], angles.cosines.x, angles.sines.x);
  rotate_and_round(values[2], values[3], angles.cosines.y, angles.sines.y);
}

__device__ __forceinline__ uint32_t lane_amax(const Values& values) {
  uint32_t amax = 0;
  BS_UNROLL
  for (const float value : values) amax = larger(amax, magnitude_bits(value));
  return amax;
}

__device__ __forceinline__ uint32_t encode_lane(const Values& values, const InputScale& scale) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({values[i] * scale.inverse, values[i + 1] * scale.inverse},
                                    __NV_SATFINITE, __NV_E4M3);
  };
  return (pair(0) | pair(2) << 16) & (is_finite(scale.value) ? ~0U : 0);
}

// At any alignment.
__device__ __forceinline__ void store_word(uint8_t* target, uint32_t word) {
  if (is_aligned(target, 4)) {
    *reinterpret_cast<uint32_t*>(target) = word;
    return;
  }
  BS_UNROLL
  for (int i = 0; i < 4; ++i) target[i] = static_cast<uint8_t>(word >> 8 * i);
}

// Each half of the warp has a scale. The rotary half's is the spare byte.
__device__ __forceinline__ void store_strip(const MutableCacheView& cache, int64_t slot, int strip,
                                            const Values& values) {
  const bool is_low = lane() < kHalfWarp;
  const uint32_t amax = lane_amax(values);
  const uint32_t low = __reduce_max_sync(~0U, is_low ? amax : 0);
  const uint32_t high = __reduce_max_sync(~0U, is_low ? 0 : amax);
  const InputScale scale = entry_scale(is_low ? low : high);
  const int column = column_in(strip);
  if (lane() % kHalfWarp == 0)
    scales_of(cache, slot)[column / kCodesPerScale] = column < kCodes ? e8m0_of(scale) : 0;
  uint8_t* bytes = values_of(cache, slot);
  if (column < kCodes) return store_word(bytes + column, encode_lane(values, scale));
  uint8_t* rotary = bytes + (2 * column - kCodes);
  store_word(rotary, bf16_pair(values[0], values[1]));
  store_word(rotary + 4, bf16_pair(values[2], values[3]));
}

__device__ __forceinline__ void store_key(const indexer::KeyPlace<Access::kWrite>& place,
                                          const Values& values) {
  const InputScale scale = entry_scale(__reduce_max_sync(~0U, lane_amax(values)));
  reinterpret_cast<uint32_t*>(place.codes)[lane()] = encode_lane(values, scale);
  if (lane() == 0) *reinterpret_cast<float*>(place.scales) = scale.value;
}

}  // namespace blockscale::gpu::append
