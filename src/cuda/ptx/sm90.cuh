// The Hopper instructions that cuda::ptx lacks.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "cuda/ptx/sm80.cuh"

namespace blockscale::gpu {

// wgmma_bf16, wgmma_fp16 and wgmma_e4m3(sums, a, b_descriptor, accumulate), for every N. A is in
// registers, or for bfloat16 and E4M3 also in shared memory.
#include "wgmma_shapes.cuh"

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a wgmma fence or wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
  BS_UNROLL
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&values)[kCount]) {
  BS_UNROLL
  for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

// Keeps the compiler from computing what depends on this before a loop, and holding it in
// registers.
__device__ __forceinline__ int64_t fresh(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ __forceinline__ void named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_on_named_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Later loads of this thread find no stale line in the L1.
__device__ __forceinline__ void acquire_global_memory() {
  asm volatile("fence.acquire.gpu;" ::: "memory");
}

// True in exactly one lane of a converged warp.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// The same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ uint32_t address_in_rank(const void* local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(local)), "r"(rank));
  return address;
}

// Four 8 x 8 matrices of 16-bit values; lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void store_matrices(void* row, const uint32_t (&values)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3])
      : "memory");
}

// Likewise, but each of those rows gets a column of its matrix.
__device__ __forceinline__ void store_matrices_transposed(void* row, const uint32_t (&values)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3])
               : "memory");
}

// Both addresses come from address_in_rank(). The barrier counts the bytes.
__device__ __forceinline__ void store_to_rank(uint32_t address, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void store_to_rank(uint32_t address, uint32_t value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address),
      "r"(value), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void prefetch_bytes_to_l2(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch_box_to_l2(const CUtensorMap& map, const int (&corner)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2])
               : "memory");
}

__device__ __forceinline__ void prefetch_box_to_l2(const CUtensorMap& map, const int (&corner)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3])
               : "memory");
}

enum class Eviction : uint8_t { kNormal, kFirst };

// The default is evict_unchanged. Under evict_normal, operands that many blocks load at once make a
// GEMM up to 20% slower. Marking x to stay gains 2%, and later kernels take up to a quarter longer.
__device__ __forceinline__ uint64_t l2_policy(Eviction eviction) {
  uint64_t policy;
  if (eviction == Eviction::kFirst) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ uint4 stream_or_zero(bool condition, const void* address,
                                                uint64_t policy) {
  uint4 four = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%5], %6; }"
      : "+r"(four.x), "+r"(four.y), "+r"(four.z), "+r"(four.w)
      : "r"(int{condition}), "l"(address), "l"(policy));
  return four;
}

__device__ __forceinline__ void load_box(void* destination, const CUtensorMap& map,
                                         const int (&corner)[3], uint64_t* barrier,
                                         uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(shared_address(barrier)),
      "l"(policy)
      : "memory");
}

__device__ __forceinline__ void load_box(void* destination, const CUtensorMap& map,
                                         const int (&corner)[4], uint64_t* barrier,
                                         uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]),
      "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void load_box(void* destination, const CUtensorMap& map,
                                         const int (&corner)[5], uint64_t* barrier,
                                         uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[4]),
      "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

// Both places and the size are multiples of 16 bytes.
__device__ __forceinline__ void load_bytes(void* destination, const void* source, uint32_t bytes,
                                           uint64_t* barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(destination)),
      "l"(source), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint64_t* barrier, uint32_t bytes) {
  namespace ptx = cuda::ptx;
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                 bytes);
}

// Copies four bytes to shared memory, in the background.
__device__ __forceinline__ void copy_word(void* destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(destination)),
               "l"(source)
               : "memory");
}

// Arrives once this thread's copy_word() and copy_or_zero() calls have landed.
__device__ __forceinline__ void arrive_after_words(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

}  // namespace blockscale::gpu
