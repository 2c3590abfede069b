// The instructions that only Hopper's attention kernels use.
#pragma once

#include "cuda/ptx/sm90.cuh"

namespace blockscale::gpu {

// wgmma_bf16_transposed(sums, a, b_descriptor) adds to the sums. B's rows run along N.
#include "wgmma_transposed_shapes.cuh"

// As load_matrices(), but a lane gets two values of a column.
__device__ __forceinline__ void load_matrix_columns(uint32_t (&values)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(shared_address(row))
               : "memory");
}

// A word of E4M3 codes, as two pairs of float16.
__device__ __forceinline__ uint2 e4m3_to_fp16(uint32_t word) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(word));
  return pairs;
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The lane's number. What follows from it is not worked out before a loop, to be held in registers.
__device__ __forceinline__ int fresh_lane() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return static_cast<int>(lane);
}

// These read only under `condition`, without a branch, so nothing waits until the value is used.
__device__ __forceinline__ uint32_t load_or(bool condition, const void* address, uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
               : "+r"(value)
               : "r"(int{condition}), "l"(address));
  return value;
}

__device__ __forceinline__ uint2 load_pair_or_zero(bool condition, const void* address) {
  uint2 two = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.v2.b32 {%0, %1}, [%3]; }"
               : "+r"(two.x), "+r"(two.y)
               : "r"(int{condition}), "l"(address));
  return two;
}

// As copy_or_zero(), for scattered data: the L2 fetches nothing beside it.
__device__ __forceinline__ void gather_or_zero(void* destination, const void* source, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          shared_address(destination)),
      "l"(source), "r"(int{exists})
      : "memory");
}

__device__ __forceinline__ void gather_pair_or_zero(void* destination, const void* source,
                                                    bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(destination)),
               "l"(source), "r"(exists ? 8 : 0)
               : "memory");
}

// Before a relaxed arrival on the cluster's barrier. A releasing one would wait for global memory.
__device__ __forceinline__ void release_shared_memory() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
template <class T>
__device__ __forceinline__ const T* in_rank(const T* local, int rank) {
  return static_cast<const T*>(__cluster_map_shared_rank(local, rank));
}

}  // namespace blockscale::gpu
