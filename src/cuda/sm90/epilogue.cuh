// The two ways in which the Hopper GEMM's sums leave the registers. They round alike.
//
// Staged: each warpgroup writes 16-bit results to its own boxes of shared memory, and TMA stores
// them while the next tile runs. It needs 16-byte aligned output rows and an unsplit K.
//
// Reduced: each block of a cluster lays its float32 sums over its ring. After a cluster barrier the
// blocks share out the tile, add the parts in rank order and store them, to any type and alignment.
// A second cluster barrier frees the rings.
#pragma once

#include <cuda/ptx>

#include "cuda/common/pairs.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/sm90/config.cuh"

namespace blockscale::gpu::sm90 {

// A consumer thread's sums[s][4 * j + 2 * r + t] is for row(s) + r and token(j) + t of the tile.
template <class C>
struct Consumer {
  int group;
  int thread;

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
  const int row = me.first_row(me.thread / 16 % C::kSlabs) + me.thread / kWarpThreads * 16 + me.thread % 16;
  return fetch_row_terms(epilogue, smaller(corner.row + row, static_cast<int>(epilogue.out.columns) - 1));
}

// Only rank 0 adds the bias.
template <class C>
__device__ __forceinline__ void finish_sums(const Epilogue& epilogue, Consumer<C> me, Corner corner,
                                            int rank, const RawRowTerms& raw, typename C::Sums& sums) {
  if (epilogue.token_scales.data != nullptr) {
    const int last_token = static_cast<int>(epilogue.out.rows) - 1;
    BS_UNROLL
    for (int i = 0; i < C::kTokens / 4; ++i) {
      const int token = smaller(corner.token + me.token(i / 2) + i % 2, last_token);
      const float scale = load(epilogue.token_scales, token);
      BS_UNROLL
      for (auto& slab_sums : sums) {
        slab_sums[i / 2 * 4 + i % 2] *= scale;
        slab_sums[i / 2 * 4 + i % 2 + 2] *= scale;
      }
    }
  }
  RowTerms mine = row_terms(epilogue, raw, slab::Codec<C::kFormat>::kDecodeFactor);
  if (rank != 0) mine.bias = 0;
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
  auto& boxes = shared.pipeline.staging[me.group];
  const auto stage_as = [&](auto make_pair) {
    for_each_row_pair(me, sums, [&](int s, int token, float first, float second) {
      const int offset = swizzle::byte_offset(token % 8, me.row_in_slab() * 2);
      *reinterpret_cast<uint32_t*>(&boxes[s][token / 8 * swizzle::kAlignment + offset]) =
          make_pair(first, second);
    });
  };
  const int barrier = 2 + me.group;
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

// Stores up to four neighbours of an output row.
__device__ __forceinline__ void store_four(const MutableMatrixView& out, bool aligned, int token,
                                           int row, float4 values) {
  const int64_t index = token * out.row_stride + row;
  if (!aligned || row + 4 > out.columns) {
    const float each[4] = {values.x, values.y, values.z, values.w};
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (row + i < out.columns) store(out, token, row + i, each[i]);
    }
  } else if (out.dtype == DType::kFloat32) {
    *reinterpret_cast<float4*>(static_cast<float*>(out.data) + index) = values;
  } else {
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + index) =
        out.dtype == DType::kBFloat16
            ? uint2{bf16_pair(values.x, values.y), bf16_pair(values.z, values.w)}
            : uint2{fp16_pair(values.x, values.y), fp16_pair(values.z, values.w)};
  }
}

// All loads are issued before the first sum, since each takes some 200 cycles.
__device__ __forceinline__ float4 sum_over_ranks(const float* partial, int split) {
  float4 parts[plan::kMaxSplit];
  BS_UNROLL
  for (int rank = 0; rank < plan::kMaxSplit; ++rank) {
    parts[rank] = rank < split ? load_from_rank(partial, rank) : float4{};
  }
  float4 sum = parts[0];
  BS_UNROLL
  for (int rank = 1; rank < plan::kMaxSplit; ++rank) {
    if (rank >= split) break;
    sum = {sum.x + parts[rank].x, sum.y + parts[rank].y, sum.z + parts[rank].z,
           sum.w + parts[rank].w};
  }
  return sum;
}

template <class C>
__device__ __forceinline__ void store_reduced(const GemmParams& params, SharedStorage<C>& shared,
                                              Consumer<C> me, Corner corner, int rank,
                                              const typename C::Sums& sums) {
  named_barrier(1, C::kConsumerThreads);  // no warpgroup still reads the ring
  for_each_row_pair(me, sums, [&](int s, int token, float first, float second) {
    *reinterpret_cast<float2*>(&shared.partial[token][me.row(s)]) = {first, second};
  });
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_release);

  constexpr int kRowThreads = C::kRows / 4;
  constexpr int kTokensAtOnce = C::kConsumerThreads / kRowThreads;
  const MutableMatrixView& out = params.epilogue.out;
  const bool aligned = rows_are_aligned(out, 4 * element_bytes(out.dtype));
  const int split = params.schedule.split;
  const int tokens = smaller(C::kTokens, static_cast<int>(out.rows) - corner.token);
  const int row = threadIdx.x % kRowThreads * 4;
  cuda::ptx::barrier_cluster_wait(cuda::ptx::sem_acquire);
  for (int token = threadIdx.x / kRowThreads * split + rank; token < tokens;
       token += kTokensAtOnce * split) {
    store_four(out, aligned, corner.token + token, corner.row + row,
               sum_over_ranks(&shared.partial[token][row], split));
  }
  // Every value that this thread loaded has arrived, since it was stored. So the barrier need
  // not release, which would wait for those stores too.
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  cuda::ptx::barrier_cluster_wait();
}

// The producer's part in store_reduced(): it leaves the ring alone until both barriers are passed.
__device__ __forceinline__ void wait_out_reduction() {
  BS_UNROLL
  for (int barrier = 0; barrier < 2; ++barrier) {
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
  }
}

}  // namespace blockscale::gpu::sm90
