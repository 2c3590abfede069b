// What all code that runs on both host and device needs.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define BS_INLINE __host__ __device__ __forceinline__
#else
#define BS_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define BS_UNROLL _Pragma("unroll")
#else
#define BS_UNROLL
#endif

// Before a loop whose turns are independent: a CPU runs them in one vector.
#if defined(_OPENMP) && !defined(__CUDACC__)
#define BS_LANES _Pragma("omp simd")
#else
#define BS_LANES BS_UNROLL
#endif

namespace blockscale {

using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

template <class T, class U>
BS_INLINE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
BS_INLINE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min and std::max take references, which device code cannot form to a constant.
template <class T>
BS_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
BS_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// `bytes` is a power of two.
BS_INLINE bool is_aligned(const void* pointer, std::uintptr_t bytes) {
  return (reinterpret_cast<std::uintptr_t>(pointer) & (bytes - 1)) == 0;
}

BS_INLINE uint32_t float_bits(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(uint32_t, value);
#endif
}

BS_INLINE float bits_float(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

// On the device these three are single instructions, which the compiler would otherwise take apart.
BS_INLINE uint32_t rotate_left(uint32_t word, int bits) {
#ifdef __CUDA_ARCH__
  asm("shf.l.wrap.b32 %0, %0, %0, %1;" : "+r"(word) : "r"(bits));
  return word;
#else
  return word << bits | word >> (32 - bits);
#endif
}

BS_INLINE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t set) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(set));
  return word;
#else
  return (word & mask) | set;
#endif
}

// Each of the selector's four low nibbles, all below 8, picks a byte of `low` and `high`.
BS_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
#else
  const uint64_t bytes = uint64_t{high} << 32 | low;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
#endif
  return picked;
}

}  // namespace blockscale
