// From a cache's codes and scales to pairs of bfloat16 values.
#pragma once

#include "cuda/attention/sm90/numbers.cuh"

namespace blockscale::gpu::sm90 {

inline constexpr uint32_t kByteSigns = 0x80808080;
inline constexpr uint32_t kByteOnes = 0x01010101;

// small_pair() gives values that are 2^120 too small. Up to this byte, a scale can make up for it.
inline constexpr uint32_t kSmallShift = 120;
inline constexpr uint32_t kLargestUsualScale = 254 - kSmallShift;
inline constexpr uint32_t kMakeUp = twice((127 + kSmallShift) << 7);

// Two E4M3 codes of a word, with their fields at the low end of bfloat16's. NaN becomes 480.
template <int kFirst, int kSecond>
__device__ __forceinline__ uint32_t small_pair(uint32_t word) {
  return signed_bytes<kFirst, kSecond>(word) << 4 & twice(0x87F0);
}

// Not zero if one of four scales is larger than usual.
__device__ __forceinline__ uint32_t large_marks(uint32_t word) {
  return ((word & ~kByteSigns) + (255 - kLargestUsualScale) * kByteOnes) & word & kByteSigns;
}

// That byte of each word, in 16 bits.
__device__ __forceinline__ uint32_t byte_pair(uint32_t first, uint32_t second, int byte) {
  return pick_bytes(first, second, 0x400 + byte * 0x101) & twice(0xFF);
}

// The values of two E8M0 bytes. The highest bit of the mantissa makes both 2^-127 and NaN.
__device__ __forceinline__ uint32_t scale_pair(uint32_t bytes) {
  return __vmaxu2(bytes << 7, twice(0x40)) | ((bytes + twice(1)) >> 2 & twice(0x40));
}

}  // namespace blockscale::gpu::sm90
