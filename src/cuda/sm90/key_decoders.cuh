// Loads a thread's quarter of a key or a query head, and turns it into tensor-core operands.
#pragma once

#include <cuda_fp8.h>

#include "core/indexer.h"
#include "core/key_fragments.h"
#include "cuda/common/pairs.cuh"

namespace blockscale::gpu::sm90 {

template <indexer::Operand kOperand, indexer::KeyFormat kFormat>
struct Quarter {
  using Operand = indexer::Operand;
  static constexpr bool kIsFp8 = kFormat == indexer::KeyFormat::kFp8;
  static constexpr int kRegisters = kOperand == Operand::kE4m3 ? 8 : 16;

  uint32_t words[kIsFp8 ? 8 : 4] = {};
  uint32_t scale_byte = 0;

  __device__ void load(const indexer::KeyPlace<Access::kRead>& place) {
    const int quarter = threadIdx.x % 4;
    BS_UNROLL
    for (int i = 0; i < (kIsFp8 ? 2 : 1); ++i) {
      const uint4 run = __ldcg(
          reinterpret_cast<const uint4*>(place.codes + run_start(kOperand, kFormat, quarter, i)));
      words[4 * i] = run.x, words[4 * i + 1] = run.y, words[4 * i + 2] = run.z,
                words[4 * i + 3] = run.w;
    }
    if constexpr (!kIsFp8) scale_byte = __ldcg(place.scales + quarter);
  }

  // Every value is exact.
  __device__ uint32_t operand(int i) const {
    if constexpr (kOperand == Operand::kE4m3) {
      return words[i];
    } else if constexpr (kOperand == Operand::kFp16) {
      const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(words[i / 2] >> i % 2 * 16, __NV_E4M3);
      return reinterpret_cast<const uint32_t&>(pair);
    } else if constexpr (kIsFp8) {
      return widen_e4m3_pair(
          __byte_perm(words[i / 4 * 2], words[i / 4 * 2 + 1], 0x40 + 0x11 * (i % 4)), 0);
    } else {
      const uint32_t codes = indexer::spread_e2m1(words[i / 4], i % 4);
      const uint32_t scales = (float_bits(e8m0_to_float(scale_byte)) >> 16) * 0x10001;
      const __nv_bfloat162 pair = __hmul2(
          __hmul2(reinterpret_cast<const __nv_bfloat162&>(codes), __float2bfloat162_rn(0x1p126F)),
          reinterpret_cast<const __nv_bfloat162&>(scales));
      return reinterpret_cast<const uint32_t&>(pair);
    }
  }
};

}  // namespace blockscale::gpu::sm90
