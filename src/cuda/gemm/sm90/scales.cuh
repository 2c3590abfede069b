// Brings FP8 block scales, in any strides and of either type, to the consumers.
//
// The scale warps fill a ring of their own, a chunk at a time. Each instruction of theirs slows the
// tensor cores, so a thread takes four neighbouring scales of a token, in one load if it can.
#pragma once

#include "cuda/gemm/sm90/loader.cuh"
#include "cuda/sm90/token_scales.cuh"

namespace blockscale::gpu::sm90 {

// A token's scale times that of each block of the tile's rows.
template <class C>
struct alignas(4 * C::kRowBlocks) TokenScales {
  float of[C::kRowBlocks];
};

// The scales that a run of stages needs.
template <class C>
__device__ __forceinline__ plan::StageRange scale_range(const GemmParams& params,
                                                        plan::StageRange stages) {
  return {stages.begin * C::kStageK >> params.scale_shift,
          ((stages.end * C::kStageK - 1) >> params.scale_shift) + 1};
}

// A scale warp thread's share of one tile: the same four blocks of each chunk, for some tokens.
template <class C>
class ScaleShare {
 public:
  __device__ ScaleShare(const GemmParams& params, const Work& work, int thread)
      : params_(params),
        block_(thread % kQuads * 4),
        token_(thread / kQuads),
        tokens_(work.tokens),
        x_(params.x_scales.row(work.group, work.token + token_)),
        weight_(params.weight_scales.row(
            work.group, smaller(work.row + lane_index() / C::kChunkBlocks % C::kRowBlocks * 128,
                                static_cast<int>(params.epilogue.out.columns) - 1) /
                            128)) {}

  // Blocks beyond K multiply zeros, so they take any scale. Nothing waits before all is fetched.
  __device__ void fill(int first_block, typename C::ScaleChunk& chunk) const {
    const ScaleGrid& weights = params_.weight_scales;
    const int weight_block =
        smaller(first_block + lane_index() % C::kChunkBlocks, params_.scale_columns - 1);
    const uint32_t weight_bits =
        C::kJoinsScales
            ? load_scale_bits(weights.type, weight_ + weight_block * weights.column_stride)
            : 0;
    float values[kPasses][4] = {};
    fetch(first_block + block_, values);
    const float weight_scale = scale_to_float(weights.type, weight_bits);
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      float factors[C::kRowBlocks];
      BS_UNROLL
      for (int b = 0; b < C::kRowBlocks; ++b) {
        factors[b] =
            C::kJoinsScales ? __shfl_sync(~0U, weight_scale, b * C::kChunkBlocks + block_ + i) : 1;
      }
      auto* scales =
          reinterpret_cast<TokenScales<C>*>(chunk.scales[block_ + i]) + scale_place<C>(token_);
      BS_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        TokenScales<C> products;
        BS_UNROLL
        for (int b = 0; b < C::kRowBlocks; ++b) products.of[b] = values[pass][i] * factors[b];
        if (token_ + pass * kPassTokens < C::kTokens)
          scales[scale_place<C>(pass * kPassTokens)] = products;
      }
    }
  }

 private:
  static constexpr int kQuads = C::kChunkBlocks / 4;
  static constexpr int kPassTokens = C::kScaleWarps * kWarpThreads / kQuads;
  static constexpr int kPasses = ceil_div(C::kTokens, kPassTokens);
  static_assert(kPasses == 1 || kPassTokens == 8 || kPassTokens % 16 == 0, "places must add up");

  // Calls visit(the address of that block's scale, pass) for the thread's tokens.
  template <class Visit>
  __device__ void for_each_token(int block, Visit visit) const {
    const ScaleGrid& grid = params_.x_scales;
    const char* source = x_ + block * grid.column_stride;
    BS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass, source += kPassTokens * grid.row_stride) {
      if (token_ + pass * kPassTokens < tokens_) visit(source, pass);
    }
  }

  __device__ void fetch(int block, float (&values)[kPasses][4]) const {
    const ScaleGrid& grid = params_.x_scales;
    const int count = params_.scale_columns - block;
    const auto one_by_one = [&](ScaleType type) {
      for_each_token(block, [&](const char* source, int pass) {
        BS_UNROLL
        for (int i = 0; i < 4; ++i, source += grid.column_stride) {
          if (i < count) values[pass][i] = bits_float(load_scale_bits(type, source));
        }
      });
    };
    if (grid.has_aligned_quads && block % 4 == 0 && count >= 4) {
      for_each_token(block, [&](const char* source, int pass) {
        const float4 all = *reinterpret_cast<const float4*>(source);
        float* four = values[pass];
        four[0] = all.x, four[1] = all.y, four[2] = all.z, four[3] = all.w;
      });
    } else if (grid.type == ScaleType::kFloat32) {
      one_by_one(ScaleType::kFloat32);
    } else {
      one_by_one(ScaleType::kE8m0);
      BS_UNROLL
      for (int i = 0; i < kPasses * 4; ++i)
        values[i / 4][i % 4] = scale_to_float(ScaleType::kE8m0, float_bits(values[i / 4][i % 4]));
    }
  }

  const GemmParams& params_;
  int block_;
  int token_;
  int tokens_;
  const char* x_;
  const char* weight_;
};

template <class C>
__device__ __forceinline__ void fill_terms(const GemmParams& params, const Work& work, int thread,
                                           typename C::ScaleChunk& chunk) {
  const Epilogue epilogue = of_group(params.epilogue, work.group);
  bool changes_sums = false;
#pragma unroll 1
  for (int i = thread; i < C::kRows; i += C::kScaleWarps * kWarpThreads) {
    const int row = smaller(work.row + i, static_cast<int>(epilogue.out.columns) - 1);
    const RowTerms terms = row_terms(epilogue, fetch_row_terms(epilogue, row));
    chunk.terms[i] = terms;
    changes_sums |= terms.factor != 1 || terms.bias != 0;
  }
  changes_sums = __any_sync(~0U, changes_sums);
  if (lane_index() == 0) chunk.terms_matter[thread / kWarpThreads] = changes_sums;
}

template <class C>
__device__ __forceinline__ void run_scale_warp(const GemmParams& params, SharedStorage<C>& shared) {
  const int thread = static_cast<int>(threadIdx.x) - (C::kWarps + 1) * kWarpThreads;
  const plan::StageRange blocks = scale_range<C>(params, my_stages<C>(params));
  uint32_t filled = 0;  // chunks; a register less than a position
  for_each_work(shared, [&](const Work& work) {
    const ScaleShare<C> share(params, work, thread);
    wait_for_inputs(params);
#pragma unroll 1
    for (int first = blocks.begin; first < blocks.end; first += C::kChunkBlocks) {
      const auto position = RingPosition<kScaleSlots>::after(filled++);
      shared.scale_ring.wait_until_empty(position);
      auto& chunk = shared.chunks[position.slot];
      share.fill(first, chunk);
      if (C::kHasTokenSlabs && first + C::kChunkBlocks >= blocks.end)
        fill_terms<C>(params, work, thread, chunk);
      shared.scale_ring.mark_full(position);
    }
    return true;
  });
}

// A consumer warp's side of the ring.
template <class C>
class ScaleReader {
 public:
  __device__ explicit ScaleReader(SharedStorage<C>& shared) : shared_(shared) {}

  // The next block's scales, in the order of scale_place().
  __device__ const float* next() {
    if (block_ == C::kChunkBlocks) release();
    if (block_ == 0) shared_.scale_ring.wait_until_full(position_);
    return chunk().scales[block_++];
  }

  // For a loop that counts the blocks itself, in place of next(). release() ends each chunk.
  __device__ const auto* next_chunk() {
    shared_.scale_ring.wait_until_full(position_);
    return chunk().scales;
  }

  __device__ const typename C::ScaleChunk& chunk() const { return shared_.chunks[position_.slot]; }

  // Each tile ends with this.
  __device__ void release() {
    shared_.scale_ring.mark_empty(position_);
    position_.advance();
    block_ = 0;
  }

 private:
  SharedStorage<C>& shared_;
  RingPosition<kScaleSlots> position_;
  int block_ = 0;
};

}  // namespace blockscale::gpu::sm90
