// The Hopper GEMM's epilogue when weights are wgmma's A operand. A warpgroup stages whole slabs,
// and TMA stores them while the next tile runs. TMA knows no end but the whole tensor's, so the
// last tile of a group is stored directly.
#pragma once

#include <cuda/ptx>

#include "cuda/gemm/sm90/store.cuh"

namespace blockscale::gpu::sm90 {

// A thread's sums[s][4 * j + 2 * r + t] is for row(s) + r and token(j) + t of the tile.
template <class C>
class WeightSlabEpilogue {
 public:
  using Sums = typename C::Sums;

  // A warp owns 16 rows of each of its slabs. To save registers, each lane fetches one of them.
  __device__ WeightSlabEpilogue(const GemmParams& params, Consumer me, const Work& work)
      : params_(params), me_(me), work_(work) {
    static_assert(C::kSlabs <= 2);
    if (kFetchesEarly) terms_ = fetch_terms();
  }

  __device__ void run(SharedStorage<C>& shared, bool is_extreme, Sums& sums) const {
    const RawRowTerms raw = kFetchesEarly ? terms_ : fetch_terms();
    if constexpr (!C::kIsPacked) pair_up_rows(sums);
    if (params_.epilogue.token_scales.data != nullptr) scale_tokens(sums);
    finish_rows(row_terms(params_.epilogue, raw,
                          C::kIsFp8 || !C::kIsPacked ? 1 : slab::decode_factor(is_extreme)),
                sums);
    if (C::kCanStage && params_.staged &&
        (params_.groups.kind == Grouping::kBatched ||
         work_.tokens == params_.schedule.tiling.tile_tokens)) {
      store_staged(shared, sums);
    } else {
      store_direct<C>(params_, work_, [&](auto* first, auto write) { visit(first, sums, write); });
    }
  }

 private:
  static constexpr bool kFetchesEarly = !C::kIsFp8 || C::kSlabs * C::kWidth < 176;

  __device__ int row_in_slab() const {
    if (C::kIsPacked) return me_.thread / 4 * 2;
    const int g = lane_index() / 4;
    return me_.thread / kWarpThreads * 16 + g + g % 2 * 7;
  }
  __device__ int first_row(int s) const { return (me_.warpgroup * C::kSlabs + s) * slab::kRows; }
  __device__ int token(int j) const { return j * 8 + me_.thread % 4 * 2; }

  __device__ RawRowTerms fetch_terms() const {
    const int row = work_.row + first_row(me_.thread / 16 % C::kSlabs) +
                    me_.thread / kWarpThreads * 16 + me_.thread % 16;
    return fetch_row_terms(of_group(params_.epilogue, work_.group),
                           smaller(row, static_cast<int>(params_.epilogue.out.columns) - 1));
  }

  // Packing makes a thread's rows neighbours. Without it they are g and g + 8, so two threads
  // trade.
  __device__ void pair_up_rows(Sums& sums) const {
    const bool is_odd = lane_index() / 4 % 2 != 0;
    BS_UNROLL
    for (int i = 0; i < C::kTokens / 4; ++i) {
      float& first = sums[0][i / 2 * 4 + i % 2];
      float& second = sums[0][i / 2 * 4 + i % 2 + 2];
      const float traded = __shfl_xor_sync(~0U, is_odd ? first : second, 4);
      first = is_odd ? traded : first;
      second = is_odd ? second : traded;
    }
  }

  __device__ void scale_tokens(Sums& sums) const {
    const RowScales source = of_group(params_.epilogue, work_.group).token_scales;
    float scales[ceil_div(C::kTokens, kWarpThreads)];  // a lane fetches every 32nd token's
    BS_UNROLL
    for (int first = 0; first < C::kTokens; first += kWarpThreads) {
      scales[first / kWarpThreads] =
          load(source, work_.token + smaller(first + lane_index(), work_.tokens - 1));
    }
    BS_UNROLL
    for (int i = 0; i < C::kTokens / 4; ++i) {
      const float scale = __shfl_sync(~0U, scales[i / 8], token(i / 2 % 4) + i % 2);
      BS_UNROLL
      for (auto& slab_sums : sums) {
        slab_sums[i / 2 * 4 + i % 2] *= scale;
        slab_sums[i / 2 * 4 + i % 2 + 2] *= scale;
      }
    }
  }

  __device__ void finish_rows(const RowTerms& mine, Sums& sums) const {
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      RowTerms rows[2];
      BS_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int lane = s * 16 + row_in_slab() % 16 + r;
        rows[r] = {__shfl_sync(~0U, mine.factor, lane), __shfl_sync(~0U, mine.bias, lane)};
      }
      BS_UNROLL
      for (int i = 0; i < C::kTokens / 2; ++i) sums[s][i] = finish(sums[s][i], rows[i / 2 % 2]);
    }
  }

  __device__ void store_staged(SharedStorage<C>& shared, const Sums& sums) const {
    auto& boxes = shared.staging[me_.warpgroup];
    const int barrier = 1 + me_.warpgroup;
    if (me_.thread == 0) wait_for_staged_stores();
    named_barrier(barrier, kWarpgroupThreads);
    with_pair_maker(params_, [&](auto make_pair) {
      BS_UNROLL
      for (int i = 0; i < C::kSlabs * C::kTokens / 4; ++i) {
        const int s = i / (C::kTokens / 4);
        const int j = i % (C::kTokens / 4) / 2;
        const int offset = shared_tile::byte_offset(token(0) + i % 2, row_in_slab() * 2);
        *reinterpret_cast<uint32_t*>(&boxes[s][j * shared_tile::kAlignment + offset]) =
            make_pair(sums[s][4 * j + i % 2], sums[s][4 * j + i % 2 + 2]);
      }
    });
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    named_barrier(barrier, kWarpgroupThreads);
    if (me_.thread != 0) return;
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s)
      store_box(params_, boxes[s], work_.group, work_.row + first_row(s), work_.token);
    cuda::ptx::cp_async_bulk_commit_group();
  }

  template <class Element, class Write>
  __device__ void visit(Element* first, const Sums& sums, Write write) const {
    const int tokens = work_.tokens - token(0);
    const int rows = static_cast<int>(params_.epilogue.out.columns) - work_.row;
    const int64_t stride = fresh(params_.epilogue.out.row_stride);
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      const int row = first_row(s) + row_in_slab();
      const int first_tokens = row < rows ? tokens : 0;
      const int second_tokens = row + 1 < rows ? tokens : 0;
      Element* at = first + token(0) * stride + row;
      BS_UNROLL
      for (int i = 0; i < C::kTokens / 4; ++i) {
        const int later = i / 2 * 8 + i % 2;
        const float* quad = &sums[s][i / 2 * 4 + i % 2];
        write(at, quad[0], quad[2], later < first_tokens, later < second_tokens);
        at += i % 2 == 0 ? stride : 7 * stride;
      }
    }
  }

  const GemmParams& params_;
  Consumer me_;
  const Work& work_;
  RawRowTerms terms_ = {};
};

}  // namespace blockscale::gpu::sm90
