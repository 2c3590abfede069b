// The Hopper GEMM's epilogue when tokens are wgmma's A operand. A warp stages its own 16 tokens,
// 64 rows at a time, and reads them back as whole lines to store. Staging the whole tile for TMA
// would take a stage from the ring, which costs more than it saves.
#pragma once

#include "cuda/sm90/multiply_fp8.cuh"
#include "cuda/sm90/store.cuh"

namespace blockscale::gpu::sm90 {

// A thread's sums[s][4 * j + 2 * t + r] is for token(s, t) and row(j) + r of the tile.
template <class C>
class TokenSlabEpilogue {
 public:
  using Sums = typename C::Sums;

  __device__ TokenSlabEpilogue(const GemmParams& params, Consumer me, const Work& work)
      : params_(params), me_(me), work_(work) {}

  __device__ void run(SharedStorage<C>& shared, ScaleReader<C>& scales, Sums& sums) const {
    if (params_.epilogue.token_scales.data != nullptr) scale_tokens(sums);
    const auto& chunk = scales.chunk();
    if (__any_sync(~0U, chunk.terms_matter[lane_index() % C::kScaleWarps]))
      finish_rows(chunk.terms, sums);
    scales.release();
    if (params_.staged) {
      with_pair_maker(params_, [&](auto make_pair) { store_staged(shared, sums, make_pair); });
    } else {
      store_direct<C>(params_, work_, [&](auto* first, auto write) { visit(first, sums, write); });
    }
  }

 private:
  static constexpr int kSlabBoxes = C::kRows / shared_tile::kColumns;

  __device__ int token(int s, int t) const {
    return first_token_of_warp<C>(me_, s) + 8 * t + lane_index() / 4;
  }
  __device__ int row(int j) const { return j * 8 + lane_index() % 4 * 2; }

  __device__ void scale_tokens(Sums& sums) const {
    const RowScales source = of_group(params_.epilogue, work_.group).token_scales;
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      BS_UNROLL
      for (int t = 0; t < 2; ++t) {
        const float scale = load(source, work_.token + smaller(token(s, t), work_.tokens - 1));
        BS_UNROLL
        for (int i = 0; i < C::kRows / 4; ++i) sums[s][i / 2 * 4 + 2 * t + i % 2] *= scale;
      }
    }
  }

  __device__ void finish_rows(const RowTerms* terms, Sums& sums) const {
    BS_UNROLL
    for (int j = 0; j < C::kRows / 8; ++j) {
      const float4 both = *reinterpret_cast<const float4*>(&terms[row(j)]);
      const RowTerms rows[2] = {{both.x, both.y}, {both.z, both.w}};
      BS_UNROLL
      for (int i = 0; i < C::kSlabs * 4; ++i) {
        float& sum = sums[i / 4][4 * j + i % 4];
        sum = finish(sum, rows[i % 2]);
      }
    }
  }

  template <class MakePair>
  __device__ void store_staged(SharedStorage<C>& shared, const Sums& sums,
                               MakePair make_pair) const {
    uint8_t* box = shared.staging[me_.warp];
    BS_UNROLL
    for (int i = 0; i < C::kSlabs * kSlabBoxes; ++i) {
      __syncwarp();
      BS_UNROLL
      for (int part = 0; part < 4; ++part) {
        const float* v = &sums[i / kSlabBoxes][i % kSlabBoxes * 32 + part * 8];
        store_matrices(
            box + shared_tile::byte_offset(lane_index() % 16, part * 32 + lane_index() / 16 * 16),
            {make_pair(v[0], v[1]), make_pair(v[2], v[3]), make_pair(v[4], v[5]),
             make_pair(v[6], v[7])});
      }
      __syncwarp();
      store_lines(box, first_token_of_warp<C>(me_, i / kSlabBoxes),
                  i % kSlabBoxes * shared_tile::kColumns);
    }
  }

  // Eight lanes share a token.
  __device__ void store_lines(const uint8_t* box, int first_token, int first_row) const {
    const MutableMatrixView& out = params_.epilogue.out;
    const int token = first_token + lane_index() / 8;
    const int row = first_row + lane_index() % 8 * 8;
    const int tokens = work_.row + row < out.columns ? work_.tokens : 0;
    const int64_t stride = fresh(out.row_stride);
    uint16_t* at =
        static_cast<uint16_t*>(out.data) + first_element(params_, work_) + token * stride + row;
    uint4 lines[4];
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      lines[i] = *reinterpret_cast<const uint4*>(
          box + shared_tile::byte_offset(lane_index() / 8 + 4 * i, lane_index() % 8 * 16));
    }
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (token + 4 * i < tokens) *reinterpret_cast<uint4*>(at + 4 * i * stride) = lines[i];
    }
  }

  template <class Element, class Write>
  __device__ void visit(Element* first, const Sums& sums, Write write) const {
    const int rows = static_cast<int>(params_.epilogue.out.columns) - work_.row - row(0);
    BS_UNROLL
    for (int i = 0; i < C::kSlabs * 2; ++i) {
      const int mine = token(i / 2, i % 2);
      const int limit = mine < work_.tokens ? rows : 0;
      Element* at = first + mine * fresh(params_.epilogue.out.row_stride) + row(0);
      BS_UNROLL
      for (int j = 0; j < C::kRows / 8; ++j) {
        const float* pair = &sums[i / 2][4 * j + i % 2 * 2];
        write(at + 8 * j, pair[0], pair[1], 8 * j < limit, 8 * j + 1 < limit);
      }
    }
  }

  const GemmParams& params_;
  Consumer me_;
  Work work_;
};

}  // namespace blockscale::gpu::sm90
