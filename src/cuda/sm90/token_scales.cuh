// One block's scales of an FP8 x in shared memory, and how the consumers apply them.
#pragma once

#include "cuda/sm90/ring.cuh"

namespace blockscale::gpu::sm90 {

// With weight slabs, a thread needs tokens 2 q, 2 q + 1, 2 q + 8 and 2 q + 9 of each 16. With token
// slabs, it needs g and g + 8. Those lie side by side.
template <class C>
__device__ __forceinline__ int scale_place(int token) {
  if (C::kHasTokenSlabs) return (token & ~15) | (token & 7) << 1 | (token & 8) >> 3;
  return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
}

// A thread's sums[i] is for its row i / 2 % 2.
__device__ __forceinline__ float of_sum(float2 rows, int i) {
  return i / 2 % 2 == 0 ? rows.x : rows.y;
}

// sums += part * its token's scale * its row's, for weight slabs.
template <class C>
__device__ __forceinline__ void add_scaled(const typename C::Sums& part, const float* scales,
                                           typename C::Sums& sums, float2 rows = {1, 1}) {
  BS_UNROLL
  for (int first = 0; first < C::kWidth / 2; first += 8) {
    const float4 four = reinterpret_cast<const float4*>(scales)[first / 2 + lane_index() % 4];
    const float mine[4] = {four.x, four.y, four.z, four.w};
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      BS_UNROLL
      for (int i = first; i < smaller(first + 8, C::kWidth / 2); ++i)
        sums[s][i] = fmaf(part[s][i], mine[i / 4 % 2 * 2 + i % 2] * of_sum(rows, i), sums[s][i]);
    }
  }
}

}  // namespace blockscale::gpu::sm90
