// The two ways in which the Hopper GEMM's sums leave the registers. They round alike.
//
// Staged: each warpgroup writes 16-bit results to its own boxes of shared memory, and TMA stores
// them while the next tile runs. It needs 16-byte aligned output rows and an unsplit K.
//
// Direct: each thread stores its own results, to any type and alignment. A launch for a later part
// of K adds them to a float32 output.
#pragma once

#include <cuda/ptx>

#include "cuda/common/pairs.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/sm90/config.cuh"

namespace blockscale::gpu::sm90 {

// A consumer thread's sums[s][4 * j + 2 * r + t] is for row(s) + r and token(j) + t of the tile.
template <class C>
struct Consumer {
  int warp;  // of the block
  int group;
  int thread;  // of the warpgroup

  __device__ int row_in_slab() const { return thread / 4 * 2; }
  __device__ int first_row(int s) const { return (group * C::kSlabs + s) * slab::kRows; }
  __device__ int row(int s) const { return first_row(s) + row_in_slab(); }
  __device__ int token(int j) const { return j * 8 + thread % 4 * 2; }
};

struct Corner {
  int row;
  int token;
};

// A warp owns 16 rows of each of its slabs. To save registers, each lane fetches one of them.
template <class C>
__device__ __forceinline__ RawRowTerms fetch_terms(const Epilogue& epilogue, Consumer<C> me,
                                                   Corner corner) {
  static_assert(C::kSlabs <= 2);
  const int row =
      me.first_row(me.thread / 16 % C::kSlabs) + me.thread / kWarpThreads * 16 + me.thread % 16;
  return fetch_row_terms(epilogue,
                         smaller(corner.row + row, static_cast<int>(epilogue.out.columns) - 1));
}

template <class C>
__device__ __forceinline__ void scale_tokens(const Epilogue& epilogue, Consumer<C> me,
                                             Corner corner, typename C::Sums& sums) {
  const int last_token = static_cast<int>(epilogue.out.rows) - 1;
  float scales[ceil_div(C::kTokens, kWarpThreads)];  // a lane fetches every 32nd token's
  BS_UNROLL
  for (int token = 0; token < C::kTokens; token += kWarpThreads) {
    scales[token / kWarpThreads] =
        load(epilogue.token_scales,
             smaller(corner.token + token + me.thread % kWarpThreads, last_token));
  }
  BS_UNROLL
  for (int i = 0; i < C::kTokens / 4; ++i) {
    const float scale = __shfl_sync(~0U, scales[i / 8], me.token(i / 2 % 4) + i % 2);
    BS_UNROLL
    for (auto& slab_sums : sums) {
      slab_sums[i / 2 * 4 + i % 2] *= scale;
      slab_sums[i / 2 * 4 + i % 2 + 2] *= scale;
    }
  }
}

template <class C>
__device__ __forceinline__ void finish_sums(const Epilogue& epilogue, Consumer<C> me, Corner corner,
                                            const RawRowTerms& raw, bool is_wide,
                                            typename C::Sums& sums) {
  if (epilogue.token_scales.data != nullptr) scale_tokens(epilogue, me, corner, sums);
  const RowTerms mine = row_terms(epilogue, raw, slab::decode_factor(is_wide));
  BS_UNROLL
  for (int s = 0; s < C::kSlabs; ++s) {
    RowTerms rows[2];
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int lane = s * 16 + me.row_in_slab() % 16 + r;
      rows[r] = {__shfl_sync(~0U, mine.factor, lane), __shfl_sync(~0U, mine.bias, lane)};
    }
    BS_UNROLL
    for (int i = 0; i < C::kTokens / 2; ++i) sums[s][i] = finish(sums[s][i], rows[i / 2 % 2]);
  }
}

// Calls visit(slab, token, the first row's sum, the second row's).
template <class C, class Visit>
__device__ __forceinline__ void for_each_row_pair(Consumer<C> me, const typename C::Sums& sums,
                                                  Visit visit) {
  BS_UNROLL
  for (int s = 0; s < C::kSlabs; ++s) {
    BS_UNROLL
    for (int i = 0; i < C::kTokens / 4; ++i) {
      const int first = i / 2 * 4 + i % 2;
      visit(s, me.token(i / 2) + i % 2, sums[s][first], sums[s][first + 2]);
    }
  }
}

__device__ __forceinline__ void wait_for_staged_stores() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
}

template <class C>
__device__ __forceinline__ void store_staged(const GemmParams& params, SharedStorage<C>& shared,
                                             Consumer<C> me, Corner corner,
                                             const typename C::Sums& sums) {
  auto& boxes = shared.staging[me.group];
  const auto stage_as = [&](auto make_pair) {
    for_each_row_pair(me, sums, [&](int s, int token, float first, float second) {
      const int offset = shared_tile::byte_offset(token % 8, me.row_in_slab() * 2);
      *reinterpret_cast<uint32_t*>(&boxes[s][token / 8 * shared_tile::kAlignment + offset]) =
          make_pair(first, second);
    });
  };
  const int barrier = 1 + me.group;
  if (me.thread == 0) wait_for_staged_stores();
  named_barrier(barrier, kGroupThreads);
  if (params.epilogue.out.dtype == DType::kBFloat16) {
    stage_as([](float first, float second) { return bf16_pair(first, second); });
  } else {
    stage_as([](float first, float second) { return fp16_pair(first, second); });
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  named_barrier(barrier, kGroupThreads);
  if (me.thread != 0) return;
  BS_UNROLL
  for (int s = 0; s < C::kSlabs; ++s) {
    const int box_corner[2] = {corner.row + me.first_row(s), corner.token};
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &params.out,
                                    box_corner, boxes[s]);
  }
  cuda::ptx::cp_async_bulk_commit_group();
}

// Calls write(address, the first row's sum, the second's, whether the first exists, the second).
template <class Element, class C, class Write>
__device__ __forceinline__ void for_each_output(const GemmParams& params, Consumer<C> me,
                                                Corner corner, const typename C::Sums& sums,
                                                Write write) {
  const MutableMatrixView& out = params.epilogue.out;
  const int tokens =
      smaller(static_cast<int>(out.rows) - corner.token, params.schedule.tile_tokens) - me.token(0);
  const int64_t stride = out.row_stride;
  BS_UNROLL
  for (int s = 0; s < C::kSlabs; ++s) {
    const int row = corner.row + me.row(s);
    const int first_tokens = row < out.columns ? tokens : 0;
    const int second_tokens = row + 1 < out.columns ? tokens : 0;
    Element* at = static_cast<Element*>(out.data) + (corner.token + me.token(0)) * stride + row;
    BS_UNROLL
    for (int i = 0; i < C::kTokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2;
      const float* quad = &sums[s][i / 2 * 4 + i % 2];
      write(at, quad[0], quad[2], token < first_tokens, token < second_tokens);
      at += i % 2 == 0 ? stride : 7 * stride;
    }
  }
}

template <class C>
__device__ __forceinline__ void store_direct(const GemmParams& params, Consumer<C> me,
                                             Corner corner, const typename C::Sums& sums) {
  const MutableMatrixView& out = params.epilogue.out;
  const bool is_bf16 = out.dtype == DType::kBFloat16;
  if (is_bf16 && rows_are_aligned(out, 4) && out.columns % 2 == 0) {
    for_each_output<uint16_t>(params, me, corner, sums,
                              [](uint16_t* at, float a, float b, bool has_a, bool) {
                                store_if(has_a, at, bf16_pair(a, b));
                              });
  } else if (out.dtype != DType::kFloat32) {
    for_each_output<uint16_t>(params, me, corner, sums,
                              [&](uint16_t* at, float a, float b, bool has_a, bool has_b) {
                                const uint32_t pair = is_bf16 ? bf16_pair(a, b) : fp16_pair(a, b);
                                store_if(has_a, at, static_cast<uint16_t>(pair));
                                store_if(has_b, at + 1, static_cast<uint16_t>(pair >> 16));
                              });
  } else if (params.schedule.first_column == 0) {
    for_each_output<float>(params, me, corner, sums,
                           [](float* at, float a, float b, bool has_a, bool has_b) {
                             store_if(has_a, at, a);
                             store_if(has_b, at + 1, b);
                           });
  } else {
    // One addition an element and launch, so the order is fixed. Unlike a load, it does not wait.
    for_each_output<float>(params, me, corner, sums,
                           [](float* at, float a, float b, bool has_a, bool has_b) {
                             add_if(has_a, at, a);
                             add_if(has_b, at + 1, b);
                           });
  }
}

}  // namespace blockscale::gpu::sm90
