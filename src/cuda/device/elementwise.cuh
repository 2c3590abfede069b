// What the memory-bound kernels share: a flat grid and block-wide reductions.
#pragma once

#include "core/base.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/runtime/launch.h"

namespace blockscale::gpu {

inline constexpr int kFlatThreads = 256;

// A thread for each item, as far as `max_blocks` allows; for_each_item() loops over the rest.
inline Grid flat_grid(int64_t items, int64_t max_blocks = 1 << 20) {
  const int64_t blocks = larger<int64_t>(1, smaller(ceil_div(items, kFlatThreads), max_blocks));
  return {dim3(static_cast<unsigned>(blocks)), kFlatThreads};
}

// Every memory-bound kernel calls this before it reads or writes; only prefetches may come first.
__device__ __forceinline__ void begin_kernel() {
  wait_for_prior_kernel();
  allow_next_kernel();
}

// `rows` x `per_row` items. Built on the host, it spares a kernel all divisions.
struct Items {
  uint64_t count;
  uint64_t reciprocal;
  uint32_t per_row;

  __host__ __device__ Items(int64_t rows, int64_t per_row)
      : count(rows * per_row),
        reciprocal(~uint64_t{0} / larger<int64_t>(per_row, 1)),
        per_row(static_cast<uint32_t>(per_row)) {}

  // Exact while count * per_row is under 2^64, which no device's memory allows to fail.
  __device__ uint32_t row(uint64_t item) const {
    return static_cast<uint32_t>(__umul64hi(item + 1, reciprocal));
  }
  __device__ uint32_t position(uint64_t item) const {
    return static_cast<uint32_t>(item) - row(item) * per_row;
  }

  Grid grid() const { return flat_grid(static_cast<int64_t>(count)); }
};

__device__ __forceinline__ uint64_t first_item() {
  return uint64_t{blockIdx.x} * kFlatThreads + threadIdx.x;
}

// Calls visit(row, position) for this thread's share of the items.
template <class Visit>
__device__ __forceinline__ void for_each_item(const Items& items, Visit visit) {
#pragma unroll 1
  for (uint64_t item = first_item(); item < items.count;
       item += uint64_t{gridDim.x} * kFlatThreads) {
    visit(int64_t{items.row(item)}, int64_t{items.position(item)});
  }
}

// Every thread of the block calls this, and all get the result. Two calls need a barrier between.
__device__ __forceinline__ uint32_t block_max(uint32_t value) {
  __shared__ uint32_t warp_values[32];
  const unsigned lane = threadIdx.x % 32;
  value = __reduce_max_sync(~0U, value);
  if (lane == 0) warp_values[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, lane < blockDim.x / 32 ? warp_values[lane] : 0);
}

__device__ __forceinline__ float warp_sum(float value) {
  BS_UNROLL
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

// The largest value among kLanes neighbours, all of which call this.
template <int kLanes>
__device__ __forceinline__ uint32_t lanes_max(uint32_t value) {
  const unsigned mask = ~0U >> (32 - kLanes) << (threadIdx.x % 32 / kLanes * kLanes);
  BS_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = larger(value, __shfl_xor_sync(mask, value, distance));
  return value;
}

}  // namespace blockscale::gpu
