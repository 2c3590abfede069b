// What the memory-bound kernels share: a flat grid, wide loads and block-wide reductions.
#pragma once

#include "core/access.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/runtime/launch.h"

namespace blockscale::gpu {

inline constexpr int kFlatThreads = 256;

// A thread for each item, as far as `max_blocks` allows; for_each_item() loops over the rest.
inline Grid flat_grid(int64_t items, int64_t max_blocks = 1 << 20) {
  const int64_t blocks = larger<int64_t>(1, smaller(ceil_div(items, kFlatThreads), max_blocks));
  return {dim3(static_cast<unsigned>(blocks)), kFlatThreads};
}

// The first statement of every memory-bound kernel.
__device__ __forceinline__ void begin_kernel() {
  wait_for_prior_kernel();
  allow_next_kernel();
}

// Calls visit(row, position) for this thread's share of `rows` x `per_row` items.
template <class Visit>
__device__ __forceinline__ void for_each_item(int64_t rows, int64_t per_row, Visit visit) {
  const uint64_t step = uint64_t{gridDim.x} * kFlatThreads;
  const auto items = static_cast<uint64_t>(rows * per_row);
  for (uint64_t item = uint64_t{blockIdx.x} * kFlatThreads + threadIdx.x; item < items;
       item += step) {
    const auto row = static_cast<int64_t>(item / static_cast<uint64_t>(per_row));
    visit(row, static_cast<int64_t>(item) - row * per_row);
  }
}

// Reads kCount values from a column that is a multiple of 8.
template <int kCount>
__device__ __forceinline__ void load_values(const MatrixView& x, int64_t row, int64_t column,
                                            float (&values)[kCount]) {
  const int64_t index = row * x.row_stride + column;
  if (!rows_are_aligned(x, 16)) {
    BS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = load(x, row, column + i);
  } else if (x.dtype == DType::kFloat32) {
    BS_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const auto four =
          *reinterpret_cast<const float4*>(static_cast<const float*>(x.data) + index + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  } else {
    uint32_t words[kCount / 2];
    BS_UNROLL
    for (int i = 0; i < kCount / 2; i += 4) {
      const auto four =
          *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + index + 2 * i);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
    const auto convert = [&](DType dtype) {
      BS_UNROLL
      for (int i = 0; i < kCount; ++i)
        values[i] = element_to_float(dtype, words[i / 2] >> i % 2 * 16);
    };
    x.dtype == DType::kBFloat16 ? convert(DType::kBFloat16) : convert(DType::kFloat16);
  }
}

// Every thread of the block calls this, and all get the result.
__device__ __forceinline__ uint32_t block_max(uint32_t value) {
  __shared__ uint32_t warp_values[32];
  const unsigned lane = threadIdx.x % 32;
  value = __reduce_max_sync(~0U, value);
  __syncthreads();  // the last call has been read
  if (lane == 0) warp_values[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0U, lane < blockDim.x / 32 ? warp_values[lane] : 0);
}

}  // namespace blockscale::gpu
