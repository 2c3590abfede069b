// Two 16-bit floats in a register, the first in the low half.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/gemm/slab_layout.h"

namespace blockscale::gpu {

__device__ __forceinline__ uint32_t bf16_pair(float first, float second) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ uint32_t fp16_pair(float first, float second) {
  const __half2 pair = __floats2half2_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

// The E4M3 codes in the high bytes of both halves. With their fields at the low end of bfloat16's
// they are 2^120 too small, and NaN has to be told from 480.
__device__ __forceinline__ uint32_t widen_high_e4m3(uint32_t apart) {
  const uint32_t fields = apart >> 4 & 0x07F007F0;
  const uint32_t bits = (apart & 0x80008000) | fields | ((fields + 0x00100010) & 0x08000800) * 15;
  const __nv_bfloat162 pair =
      __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), __float2bfloat162_rn(0x1p120F));
  return reinterpret_cast<const uint32_t&>(pair);
}

// Bytes 2 * half and 2 * half + 1 of a word of E4M3 codes.
__device__ __forceinline__ uint32_t widen_e4m3_pair(uint32_t word, int half) {
  return widen_high_e4m3(__byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424));
}

// Two of the eight bytes, each widened to 16 bits with its sign.
__device__ __forceinline__ uint32_t pick_signed_bytes(uint32_t low, uint32_t high, int first,
                                                      int second) {
  const uint32_t selector = (0x80 + 0x11 * first) | (0x80 + 0x11 * second) << 8;
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

template <int kFirst, int kSecond>
__device__ __forceinline__ uint32_t signed_bytes(uint32_t word) {
  return pick_signed_bytes(word, 0, kFirst, kSecond);
}

// From such a pair of E4M3 codes to bfloat16. NaN becomes 480.
__device__ __forceinline__ uint32_t widen_signed_e4m3(uint32_t bytes) {
  const uint32_t small = bytes << 4 & 0x87F087F0;
  const __nv_bfloat162 pair =
      __hmul2(reinterpret_cast<const __nv_bfloat162&>(small), __float2bfloat162_rn(0x1p120F));
  return reinterpret_cast<const uint32_t&>(pair);
}

// Has a byte's top bit set if an E4M3 code of the word is NaN: only that changes sign by adding 1.
__device__ __forceinline__ uint32_t nan_marks(uint32_t word) { return (word + 0x01010101) ^ word; }

// One packed word to the A operand of a k16 step.
__device__ __forceinline__ void decode_word(uint32_t word, uint32_t multipliers, bool is_extreme,
                                            uint32_t (&a)[4]) {
  const auto scales = reinterpret_cast<const __nv_bfloat162&>(multipliers);
  slab::spread(word, a);
  BS_UNROLL
  for (int reg = 0; reg < 4; ++reg) {
    auto& pair = reinterpret_cast<__nv_bfloat162&>(a[reg]);
    if (is_extreme) pair = __hmul2(pair, __float2bfloat162_rn(slab::kExtremePrescale));
    pair = __hmul2(pair, reg % 2 == 0 ? __low2bfloat162(scales) : __high2bfloat162(scales));
  }
}

}  // namespace blockscale::gpu
