// Brings a thin block's columns of x into shared memory: normalized, and in the weight's type.
//
// Eight lanes share a token's block of 128 columns. Columns beyond K become zeros. Tokens beyond x
// hold anything, since their sums are never stored.
#pragma once

#include "cuda/device/encode.cuh"
#include "cuda/gemm/input_norm.cuh"
#include "cuda/gemm/sm90/thin_block.cuh"

namespace blockscale::gpu::sm90 {

template <int kWidth, bool kIdeal>
class ThinInput {
 public:
  __device__ ThinInput(const ThinParams& params, const ThinBlock& block)
      : params_(params), block_(block) {}

  // All workers call these three, the first before the prior kernel has ended.
  __device__ __forceinline__ void prefetch() const {
    if (block_.first_row != 0) return;
#pragma unroll 1
    for (int index = block_of_thread(); index < block_.scale_blocks; index += block_stride()) {
      prefetch_chunk<kIdeal>(params_.x, token(), column(index));
      prefetch_chunk<kIdeal>(params_.norm.weight, token(), column(index));
    }
  }

  __device__ __forceinline__ void convert() const {
    if (params_.norm.weight.data != nullptr) {
      convert_all<true>(share_inverse_rms());
    } else {
      convert_all<false>(1);
    }
  }

  static __device__ __forceinline__ void publish() {
    __syncwarp();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    named_barrier(kBarrier, kThinWorkers);
  }

 private:
  static constexpr int kBarrier = 1;
  static constexpr int kLanes = kScaleColumns / kChunk;
  static constexpr int kWarps = kThinWorkers / kWarpThreads;
  static constexpr int kBoxBytes = kWidth * shared_tile::kRowBytes;

  static __device__ int chunk() { return threadIdx.x % kLanes; }
  __device__ int token() const { return threadIdx.x / kLanes & (1 << params_.token_shift) - 1; }
  __device__ int block_of_thread() const { return threadIdx.x / kLanes >> params_.token_shift; }
  __device__ int block_stride() const { return kThinWorkers / kLanes >> params_.token_shift; }
  __device__ int column(int index) const {
    return block_.first_column + index * kScaleColumns + chunk() * kChunk;
  }

  __device__ __forceinline__ float share_inverse_rms() const {
    const int warp = threadIdx.x / kWarpThreads;
    if (warp < params_.x.rows) {
      float found[kWidth / kWarps];
      find_inverse_rms<kIdeal>(params_.x, warp, kWarps, params_.norm.eps, found);
      BS_UNROLL
      for (int r = 0; r < kWidth / kWarps; ++r) {
        if (lane_index() == 0) block_.header->inv_rms[warp + r * kWarps] = found[r];
      }
    }
    named_barrier(kBarrier, kThinWorkers);
    return block_.header->inv_rms[token()];
  }

  // Few warps are at work, so the time is that of a chunk's chain of instructions, unless several
  // chunks overlap. Hence no branch lies between them.
  template <bool kHasNorm>
  __device__ __forceinline__ void convert_all(float inv_rms) const {
    constexpr int kMostTogether = kIdeal ? 4 : 1;
    const int warp_start = __shfl_sync(~0U, block_of_thread(), 0);
#pragma unroll 1
    for (int done = 0; warp_start + done < block_.scale_blocks;
         done += kMostTogether * block_stride()) {
      const int remaining = block_.scale_blocks - warp_start - done;
      if (!kIdeal || remaining <= block_stride()) {
        convert_chunks<kHasNorm, 1>(block_of_thread() + done, inv_rms);
      } else if (remaining <= 2 * block_stride()) {
        convert_chunks<kHasNorm, 2>(block_of_thread() + done, inv_rms);
      } else {
        convert_chunks<kHasNorm, kMostTogether>(block_of_thread() + done, inv_rms);
      }
    }
  }

  template <bool kHasNorm, int kCount>
  __device__ __forceinline__ void convert_chunks(int first, float inv_rms) const {
    RawChunk<kChunk> raw[kCount];
    RawChunk<kChunk> weights[kCount];
    BS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int index = first + i * block_stride();
      const bool exists = index < block_.scale_blocks && token() < params_.x.rows;
      const int from = exists ? column(index) : params_.x.columns;
      raw[i] = fetch_chunk<kIdeal>(params_.x, token(), from);
      if constexpr (kHasNorm) weights[i] = fetch_chunk<kIdeal>(params_.norm.weight, 0, from);
    }
    const auto for_each_chunk = [&](auto store) {
      BS_UNROLL
      for (int i = 0; i < kCount; ++i) {
        float values[kChunk];
        raw[i].convert(dtype_of<kIdeal>(params_.x), values);
        if constexpr (kHasNorm)
          normalize_chunk<kIdeal>(values, inv_rms, params_.norm.weight, weights[i]);
        store(values, first + i * block_stride());
      }
    };
    if (block_.is_fp8) {
      for_each_chunk([&](const auto& values, int index) { store_codes(values, index); });
    } else {
      for_each_chunk([&](const auto& values, int index) { store_bf16(values, index); });
    }
  }

  __device__ void* place(int box, int byte) const {
    return block_.x + box * kBoxBytes + shared_tile::byte_offset(token(), byte);
  }

  __device__ __forceinline__ void store_codes(const float (&values)[kChunk], int index) const {
    const bool exists = index < block_.scale_blocks;
    uint32_t amax = chunk_amax(values);
    BS_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2)
      amax = larger(amax, __shfl_xor_sync(~0U, amax, distance));
    const InputScale scale = input_scale(amax);
    if (exists && chunk() == 0) block_.header->x_scales[index * kWidth + token()] = scale.value;
    // Beside a scale of NaN, any codes will do.
    store_shared_if(exists, place(index, chunk() * kChunk), encode_fp8(values, 1, scale.inverse));
  }

  __device__ __forceinline__ void store_bf16(const float (&values)[kChunk], int index) const {
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* v = values + 8 * half;
      store_shared_if(index < block_.scale_blocks,
                      place(2 * index + chunk() / 4, chunk() % 4 * 32 + 16 * half),
                      {bf16_pair(v[0], v[1]), bf16_pair(v[2], v[3]), bf16_pair(v[4], v[5]),
                       bf16_pair(v[6], v[7])});
    }
  }

  const ThinParams& params_;
  const ThinBlock& block_;
};

}  // namespace blockscale::gpu::sm90
