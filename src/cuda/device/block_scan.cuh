// Prefix sums. CUB's has every thread add up all warps' sums, which costs five times as much.
#pragma once

#include "core/base.h"

namespace blockscale::gpu {

// Of this lane and those before it.
__device__ __forceinline__ uint32_t warp_scan(uint32_t value) {
  BS_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

struct Scanned {
  uint32_t before;
  uint32_t total;
};

// Every thread of the block calls this. `sums` is shared, and two calls need a barrier between.
template <int kThreads>
__device__ __forceinline__ Scanned block_scan(uint32_t value, uint32_t (&sums)[32]) {
  const unsigned lane = threadIdx.x % 32;
  const uint32_t within = warp_scan(value);
  if (lane == 31) sums[threadIdx.x / 32] = within;
  __syncthreads();
  const uint32_t sum = lane < kThreads / 32 ? sums[lane] : 0;
  return {within - value + __reduce_add_sync(~0U, lane < threadIdx.x / 32 ? sum : 0),
          __reduce_add_sync(~0U, sum)};
}

}  // namespace blockscale::gpu
