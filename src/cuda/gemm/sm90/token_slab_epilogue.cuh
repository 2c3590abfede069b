// The Hopper GEMM's epilogue when tokens are wgmma's A operand.
//
// An SM needs over a microsecond to write a tile out, so consumers only stage it, and the store
// warp writes it while the next tile runs.
#pragma once

#include "cuda/gemm/sm90/scales.cuh"
#include "cuda/gemm/sm90/store.cuh"

namespace blockscale::gpu::sm90 {

// TMA knows no end but the whole tensor's, so a group's last box needs this. Eight lanes share a
// token.
__device__ __forceinline__ void store_part_of_box(const GemmParams& params, const uint8_t* box,
                                                  const Work& part) {
  const MutableMatrixView& out = params.epilogue.out;
  const int row = lane_index() % 8 * 8;
  if (part.row + row >= out.columns) return;
  uint16_t* at = static_cast<uint16_t*>(out.data) + first_element(params, part) + row;
#pragma unroll 2
  for (int token = lane_index() / 8; token < part.tokens; token += 4) {
    *reinterpret_cast<uint4*>(at + token * out.row_stride) =
        *reinterpret_cast<const uint4*>(box + shared_tile::byte_offset(token, row * 2));
  }
}

// The part of a tile in its staging area's box number `index`.
template <class C>
__device__ __forceinline__ Work part_in_box(const Work& work, int index) {
  constexpr int kSlabBoxes = C::kWarpBoxes / C::kSlabs;
  const int slab = index % C::kWarpBoxes / kSlabBoxes;
  const int token = first_token_of<C>(index / C::kWarpBoxes, slab);
  return {work.group, work.row + first_row_of<C>(slab) + index % kSlabBoxes * shared_tile::kColumns,
          work.token + token, index < C::kWarps * C::kWarpBoxes ? work.tokens - token : 0};
}

// Each lane has a box. All blocks end their tiles together, and a burst of stores would hold up
// their loads; so if a long tile follows, the lanes take turns with a pause.
template <class C>
__device__ __forceinline__ void store_tile(const GemmParams& params, SharedStorage<C>& shared,
                                           const Work& work, bool is_paced) {
  static_assert(C::kWarps * C::kWarpBoxes <= kWarpThreads);
  constexpr unsigned kPauseNanoseconds = 128;
  const auto box = [&](int index) {
    return shared.staging[index / C::kWarpBoxes][index % C::kWarpBoxes];
  };
  const Work mine = part_in_box<C>(work, lane_index());
  const bool is_whole = mine.tokens >= (params.groups.kind == Grouping::kBatched ? 1 : 16);
#pragma unroll 1
  for (int turn = 0; turn < (is_paced ? C::kWarps * C::kWarpBoxes : 1); ++turn) {
    if (is_whole && (!is_paced || turn == lane_index()))
      store_box(params, box(lane_index()), mine.group, mine.row, mine.token);
    __syncwarp();
    if (is_paced) __nanosleep(kPauseNanoseconds);
  }
  for (unsigned rest = __ballot_sync(~0U, mine.tokens > 0 && !is_whole); rest != 0;
       rest &= rest - 1)
    store_part_of_box(params, box(__ffs(rest) - 1), part_in_box<C>(work, __ffs(rest) - 1));
  cuda::ptx::cp_async_bulk_commit_group();
  wait_for_staged_stores();
}

template <class C>
__device__ __forceinline__ void run_store_warp(const GemmParams& params, SharedStorage<C>& shared) {
  constexpr int kLongTileStages = 24;
  RingPosition<1> position;
  RingPosition<kQueueSlots> next;
  wait_for_inputs(params);
  for_each_work(shared, [&](const Work& queued) {
    if (!params.staged) return true;
    const Work work = queued;
    next.advance();
    shared.queue.wait_until_full(next);
    const bool is_paced =
        shared.work[next.slot].tokens != 0 && params.schedule.stages >= kLongTileStages;
    shared.store_ring.wait_until_full(position);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    store_tile(params, shared, work, is_paced);
    shared.store_ring.mark_empty(position);
    position.advance();
    return true;
  });
}

// What a consumer warp does around each tile that it stages.
struct NoHooks {
  __device__ void before_staging(const Work&) const {}
  __device__ void after_staging(const Work&) const {}
};

// A thread's sums[s][4 * j + 2 * t + r] is for token(s, t) and row(s, j) + r of the tile.
template <class C>
class TokenSlabEpilogue {
 public:
  using Sums = typename C::Sums;

  __device__ TokenSlabEpilogue(const GemmParams& params, SharedStorage<C>& shared, Consumer me)
      : params_(params), shared_(shared), me_(me) {}

  template <class Hooks>
  __device__ void run(const Work& work, ScaleReader<C>& scales, Sums& sums, Hooks hooks) {
    if (params_.epilogue.token_scales.data != nullptr) scale_tokens(work, sums);
    const auto& chunk = scales.chunk();
    if (__any_sync(~0U, chunk.terms_matter[lane_index() % C::kScaleWarps]))
      finish_rows(chunk.terms, sums);
    scales.release();
    if (!params_.staged) {
      store_direct<C>(params_, work,
                      [&](auto* first, auto write) { visit(work, first, sums, write); });
      return;
    }
    hooks.before_staging(work);
    shared_.store_ring.wait_until_empty(staged_);
    with_pair_maker(params_, [&](auto make_pair) { stage(sums, make_pair); });
    hooks.after_staging(work);
    shared_.store_ring.mark_full(staged_);
    staged_.advance();
  }

 private:
  __device__ int token(int s, int t) const {
    return first_token_of<C>(me_.warp, s) + 8 * t + lane_index() / 4;
  }
  __device__ int row(int s, int j) const {
    return first_row_of<C>(s) + j * 8 + lane_index() % 4 * 2;
  }

  __device__ void scale_tokens(const Work& work, Sums& sums) const {
    const RowScales source = of_group(params_.epilogue, work.group).token_scales;
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      float scales[2];
      BS_UNROLL
      for (int t = 0; t < 2; ++t)
        scales[t] = load(source, work.token + smaller(token(s, t), work.tokens - 1));
      BS_UNROLL
      for (int i = 0; i < C::kWidth / 2; ++i) sums[s][i] *= scales[i / 2 % 2];
    }
  }

  __device__ void finish_rows(const RowTerms* terms, Sums& sums) const {
    BS_UNROLL
    for (int n = 0; n < C::kSlabs * C::kWidth / 8; ++n) {
      const int s = n % C::kSlabs;
      const int j = n / C::kSlabs;
      const float4 both = *reinterpret_cast<const float4*>(&terms[row(s, j)]);
      const RowTerms rows[2] = {{both.x, both.y}, {both.z, both.w}};
      BS_UNROLL
      for (int i = 4 * j; i < 4 * j + 4; ++i) sums[s][i] = finish(sums[s][i], rows[i % 2]);
    }
  }

  template <class MakePair>
  __device__ void stage(const Sums& sums, MakePair make_pair) const {
    BS_UNROLL
    for (int n = 0; n < C::kWarpBoxes * 4; ++n) {
      const float* v = &sums[n * 8 / (C::kWidth / 2)][n * 8 % (C::kWidth / 2)];
      store_matrices(
          shared_.staging[me_.warp][n / 4] +
              shared_tile::byte_offset(lane_index() % 16, n % 4 * 32 + lane_index() / 16 * 16),
          {make_pair(v[0], v[1]), make_pair(v[2], v[3]), make_pair(v[4], v[5]),
           make_pair(v[6], v[7])});
    }
  }

  template <class Element, class Write>
  __device__ void visit(const Work& work, Element* first, const Sums& sums, Write write) const {
    BS_UNROLL
    for (int n = 0; n < C::kSlabs * 2; ++n) {
      const int s = n / 2;
      const int mine = token(s, n % 2);
      const int rows = static_cast<int>(params_.epilogue.out.columns) - work.row - row(s, 0);
      const int limit = mine < work.tokens ? rows : 0;
      Element* at = first + mine * fresh(params_.epilogue.out.row_stride) + row(s, 0);
      BS_UNROLL
      for (int j = 0; j < C::kWidth / 8; ++j) {
        const float* pair = &sums[s][4 * j + n % 2 * 2];
        write(at + 8 * j, pair[0], pair[1], 8 * j < limit, 8 * j + 1 < limit);
      }
    }
  }

  const GemmParams& params_;
  SharedStorage<C>& shared_;
  Consumer me_;
  RingPosition<1> staged_;
};

}  // namespace blockscale::gpu::sm90
