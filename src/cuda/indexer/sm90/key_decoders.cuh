// Loads a thread's quarter of a key or a query head, and turns it into tensor-core operands.
#pragma once

#include <cuda_fp8.h>

#include "core/indexer/key_fragments.h"
#include "core/indexer/problems.h"
#include "core/shared_tile.h"
#include "cuda/device/pairs.cuh"
#include "cuda/ptx/sm80.cuh"

namespace blockscale::gpu::sm90 {

template <indexer::Operand kOperand, indexer::KeyFormat kFormat>
struct Quarter {
  using Operand = indexer::Operand;
  static constexpr bool kIsFp8 = kFormat == indexer::KeyFormat::kFp8;
  static constexpr int kRegisters = kOperand == Operand::kE4m3 ? 8 : 16;

  static constexpr int kRuns = kIsFp8 ? 2 : 1;  // of 16 bytes

  uint32_t words[4 * kRuns] = {};
  uint32_t scale_byte = 0;

  // E4M3 keeps its order, so any split will do, and this one fills whole sectors.
  static constexpr int kRunStep = kOperand == Operand::kE4m3 ? 64 : 16;
  static __device__ int run_start(int run) {
    return threadIdx.x % 4 * (kOperand == Operand::kE4m3 ? 16 : 16 * kRuns) + run * kRunStep;
  }

  __device__ void set_run(int run, uint4 four) {
    uint32_t* mine = words + 4 * run;
    mine[0] = four.x, mine[1] = four.y, mine[2] = four.z, mine[3] = four.w;
  }

  // Strides fit in 32 bits, which saves most of the instructions.
  __device__ void load_or_clear(bool exists, const indexer::Queries& q, uint32_t row,
                                uint32_t head) {
    const uint8_t* codes = q.codes + run_start(0) +
                           uint64_t{row} * static_cast<uint32_t>(q.row_stride) +
                           uint64_t{head} * static_cast<uint32_t>(q.head_stride);
    BS_UNROLL
    for (int run = 0; run < kRuns; ++run)
      set_run(run, load_or_zero(exists, codes + run * kRunStep));
    if constexpr (!kIsFp8)
      scale_byte = exists ? __ldcg(indexer::head_of(q, row, head).scales + threadIdx.x % 4) : 0;
  }

  // In a page in shared memory, where FP8 codes are swizzled.
  static __device__ int offset_of(int key) {
    return kIsFp8 ? shared_tile::byte_offset(key, run_start(0))
                  : key * indexer::code_bytes(kFormat) + run_start(0);
  }

  __device__ void read(const uint8_t* codes, int offset, const uint32_t* scales) {
    static_assert(kOperand != Operand::kE4m3, "the runs must be neighbours");
    BS_UNROLL
    for (int run = 0; run < kRuns; ++run)
      set_run(run, *reinterpret_cast<const uint4*>(codes + (offset ^ 16 * run)));
    if constexpr (!kIsFp8) scale_byte = reinterpret_cast<const uint8_t*>(scales)[threadIdx.x % 4];
  }

  // Every value is exact. A whole warp calls this.
  __device__ __forceinline__ void widen(uint32_t (&operands)[kRegisters]) const {
    BS_UNROLL
    for (int i = 0; i < kRegisters; ++i) operands[i] = operand(i);
    if constexpr (!kIsFp8) {
      if (!__any_sync(~0U, scale_byte > kFoldedScale)) return;
      const float rest = scale_byte > kFoldedScale ? e8m0_to_float(scale_byte) / 2 : 1;
      BS_UNROLL
      for (int i = 0; i < kRegisters; ++i) operands[i] = times(operands[i], float_bits(rest) >> 16);
    }
  }

 private:
  // One factor can hold both 2^126 and a scale up to this one, which is 2.
  static constexpr uint32_t kFoldedScale = 128;

  static __device__ uint32_t times(uint32_t pair, uint32_t bfloat16_bits) {
    const uint32_t factors = bfloat16_bits * 0x10001;
    const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(pair),
                                           reinterpret_cast<const __nv_bfloat162&>(factors));
    return reinterpret_cast<const uint32_t&>(product);
  }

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
      return times(indexer::spread_e2m1(words[i / 4], i % 4),
                   (smaller(scale_byte, kFoldedScale) + 126) << 7);
    }
  }
};

}  // namespace blockscale::gpu::sm90
