// The two ways in which the Hopper GEMM's sums leave the registers. They round alike.
//
// Staged: 16-bit results go to shared memory, and TMA stores them while the next tile runs. It
// needs 16-byte aligned output rows and an unsplit K.
//
// Direct: each thread stores its own results, to any type and alignment. A launch for a later part
// of K adds them to a float32 output.
#pragma once

#include <cuda/ptx>

#include "cuda/device/pairs.cuh"
#include "cuda/gemm/sm90/config.cuh"
#include "cuda/ptx/sm90.cuh"

namespace blockscale::gpu::sm90 {

__device__ __forceinline__ int64_t first_element(const GemmParams& params, const Work& work) {
  const Epilogue& epilogue = params.epilogue;
  return work.group * epilogue.out_step + work.token * epilogue.out.row_stride + work.row;
}

__device__ __forceinline__ void wait_for_staged_stores() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
}

__device__ __forceinline__ void store_box(const GemmParams& params, const void* box, int group,
                                          int row, int token) {
  const int corner[3] = {row, token, group * params.out_stacked};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &params.out,
                                  corner, box);
}

// Calls stage(a function from two floats to a pair of the output's 16-bit type).
template <class Stage>
__device__ __forceinline__ void with_pair_maker(const GemmParams& params, Stage stage) {
  if (params.epilogue.out.dtype == DType::kBFloat16) {
    stage([](float first, float second) { return bf16_pair(first, second); });
  } else {
    stage([](float first, float second) { return fp16_pair(first, second); });
  }
}

// for_each_pair(the tile's first element, write) calls, for sums that are neighbours in the output,
// write(address, the first, the second, whether the first exists, whether the second does).
template <class C, class ForEachPair>
__device__ __forceinline__ void store_direct(const GemmParams& params, const Work& work,
                                             ForEachPair for_each_pair) {
  const MutableMatrixView& out = params.epilogue.out;
  const int64_t first = first_element(params, work);
  uint16_t* halves = static_cast<uint16_t*>(out.data) + first;
  float* floats = static_cast<float*>(out.data) + first;
  const bool is_bf16 = out.dtype == DType::kBFloat16;
  if (has_bf16_pairs(params.epilogue)) {
    for_each_pair(halves, [](uint16_t* at, float a, float b, bool has_a, bool) {
      store_if(has_a, at, bf16_pair(a, b));
    });
  } else if (out.dtype != DType::kFloat32) {
    for_each_pair(halves, [&](uint16_t* at, float a, float b, bool has_a, bool has_b) {
      const uint32_t pair = is_bf16 ? bf16_pair(a, b) : fp16_pair(a, b);
      store_if(has_a, at, static_cast<uint16_t>(pair));
      store_if(has_b, at + 1, static_cast<uint16_t>(pair >> 16));
    });
  } else if (C::kIsFp8 || params.schedule.first_column == 0) {
    for_each_pair(floats, [](float* at, float a, float b, bool has_a, bool has_b) {
      store_if(has_a, at, a);
      store_if(has_b, at + 1, b);
    });
  } else {
    // One addition an element and launch, so the order is fixed. Unlike a load, it does not wait.
    for_each_pair(floats, [](float* at, float a, float b, bool has_a, bool has_b) {
      add_if(has_a, at, a);
      add_if(has_b, at + 1, b);
    });
  }
}

}  // namespace blockscale::gpu::sm90
