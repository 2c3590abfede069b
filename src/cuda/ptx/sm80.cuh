// Instructions for every GPU from Ampere on.
#pragma once

#include "core/base.h"

namespace blockscale::gpu {

// Programmatic dependent launch, which does nothing before Hopper. Until wait_for_prior_kernel()
// returns, the kernel before this one may still be reading and writing any global memory.
__device__ __forceinline__ void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// In place of the wait, for a kernel whose inputs were final before the prior one let it start. The
// L1 may still hold older lines. Some thread has to wait all the same, or the next kernel could
// overtake the prior one.
__device__ __forceinline__ void join_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// The same value, which then keeps a register. ptxas would rather work it out again in each turn of
// a loop. A whole warp calls this.
__device__ __forceinline__ int held(int value) { return __shfl_sync(~0U, value, threadIdx.x % 32); }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_fp16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of 16-bit values; lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&values)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(shared_address(row))
               : "memory");
}

// Copies 16 aligned bytes to shared memory, in the background. Unless `exists`, it writes zeros
// and reads nothing.
__device__ __forceinline__ void copy_or_zero(void* destination, const void* source, bool exists) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(destination)),
      "l"(source), "r"(exists ? 16 : 0)
      : "memory");
}

// Ends a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPendingGroups>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

// Without a branch, and without reading unless `condition`.
__device__ __forceinline__ uint4 load_or_zero(bool condition, const void* address) {
  uint4 four = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(four.x), "+r"(four.y), "+r"(four.z), "+r"(four.w)
               : "r"(int{condition}), "l"(address));
  return four;
}

__device__ __forceinline__ void load_word_if(bool condition, const void* address, uint32_t& value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.b32 %0, [%2]; }"
               : "+r"(value)
               : "r"(int{condition}), "l"(address));
}

__device__ __forceinline__ void load_byte_if(bool condition, const void* address, uint32_t& value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u8 %0, [%2]; }"
               : "+r"(value)
               : "r"(int{condition}), "l"(address));
}

// As load_or_zero(), for what is read only once.
__device__ __forceinline__ uint4 stream_or_zero(bool condition, const void* address) {
  uint4 four = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
      "@p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%5]; }"
      : "+r"(four.x), "+r"(four.y), "+r"(four.z), "+r"(four.w)
      : "r"(int{condition}), "l"(address));
  return four;
}

__device__ __forceinline__ uint2 stream_pair_or_zero(bool condition, const void* address) {
  uint2 two = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.L1::no_allocate.v2.b32 {%0, %1}, [%3]; }"
      : "+r"(two.x), "+r"(two.y)
      : "r"(int{condition}), "l"(address));
  return two;
}

// Predicated writes to global memory. Left to itself, the compiler branches around each one.
__device__ __forceinline__ void store_if(bool condition, void* address, uint32_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{condition}),
      "l"(address), "r"(value));
}

__device__ __forceinline__ void store_if(bool condition, void* address, uint16_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{condition}),
      "l"(address), "h"(value));
}

__device__ __forceinline__ void store_if(bool condition, void* address, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int{condition}),
      "l"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

// Casting a sum to an integer instead would copy it inside the main loop, and serialize wgmma.
__device__ __forceinline__ void store_if(bool condition, float* address, float value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int{condition}),
      "l"(address), "f"(value));
}

__device__ __forceinline__ void store_shared_if(bool condition, void* address, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int{condition}),
      "r"(shared_address(address)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

__device__ __forceinline__ void add_if(bool condition, float* address, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(
                   int{condition}),
               "l"(address), "f"(value));
}

}  // namespace blockscale::gpu
