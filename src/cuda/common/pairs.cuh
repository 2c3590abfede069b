// Two 16-bit floats in a register, the first in the low half.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/slab_layout.h"

namespace blockscale::gpu {

__device__ __forceinline__ uint32_t bf16_pair(float first, float second) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ uint32_t fp16_pair(float first, float second) {
  const __half2 pair = __floats2half2_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

// One packed word to the A operand of a k16 step.
__device__ __forceinline__ void decode_word(uint32_t word, uint32_t multipliers, bool is_wide,
                                            uint32_t (&a)[4]) {
  const auto scales = reinterpret_cast<const __nv_bfloat162&>(multipliers);
  slab::spread(word, a);
  BS_UNROLL
  for (int reg = 0; reg < 4; ++reg) {
    auto& pair = reinterpret_cast<__nv_bfloat162&>(a[reg]);
    if (is_wide) pair = __hmul2(pair, __float2bfloat162_rn(slab::kWidePrescale));
    pair = __hmul2(pair, reg % 2 == 0 ? __low2bfloat162(scales) : __high2bfloat162(scales));
  }
}

}  // namespace blockscale::gpu
