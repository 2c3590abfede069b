// How an entry's queries get to the logits kernel's shared memory. The scoring warpgroups take
// halves of tiles in turn, and four threads take a head. Heads that only pad a tile are zeros.
#pragma once

#include "cuda/device/chunks.cuh"
#include "cuda/indexer/sm90/config.cuh"

namespace blockscale::gpu::sm90 {

__device__ __forceinline__ void prefetch_head(const indexer::Queries& q, int row, int number) {
  prefetch_to_l2(indexer::head_of(q, row, number).codes);
  if (number % 8 == 0) prefetch_chunk<false>(q.weights, row, number);
}

inline constexpr int kHalfHeads = plan::kTileHeads / 2;
inline constexpr int kScorersBarrier = 1;

template <class C, class Quarter>
__device__ __forceinline__ void store_head(LogitsStorage<C>& shared, int half, int place,
                                           const Quarter& quarter) {
  uint32_t operands[Quarter::kRegisters];
  quarter.widen(operands);
  BS_UNROLL
  for (int i = 0; i < Quarter::kRegisters; i += 4) {
    uint8_t* box = shared.queries[i / 8] + half * (C::kTileBytes / 2);
    const uint32_t four[4] = {operands[i], operands[i + 1], operands[i + 2], operands[i + 3]};
    if constexpr (C::kOperand == indexer::Operand::kE4m3) {
      const int offset = shared_tile::byte_offset(place, Quarter::run_start(i / 4));
      *reinterpret_cast<uint4*>(box + offset) = {four[0], four[1], four[2], four[3]};
    } else {
      const int head = place / 8 * 8 + threadIdx.x % 8;
      store_matrices(box + shared_tile::byte_offset(head, (i % 8 + lane_index() / 8) * 16), four);
    }
  }
}

// Thread r calls this for the entry's row r.
template <class C>
__device__ __forceinline__ void store_row(const LogitsParams& params, LogitsStorage<C>& shared,
                                          int number, const indexer::Range& range) {
  const indexer::LogitsProblem& problem = params.problem;
  LogitsRow* row = shared.rows + threadIdx.x * params.plan.row_tiles;
#pragma unroll 1
  for (int part = 1; part < params.plan.row_tiles; ++part) *row++ = {nullptr, -1, 0};
  *row = {problem.out + number * problem.out_stride - problem.origin(range), range.start,
          static_cast<uint32_t>(range.end - range.start)};
}

template <class C>
__device__ __forceinline__ void store_weight(LogitsStorage<C>& shared, int half, int place,
                                             DType dtype, uint32_t bits) {
  auto* four = reinterpret_cast<float*>(&shared.weights[2 * half + place / 16][place / 2 % 4]);
  four[place / 8 % 2 * 2 + place % 2] = element_to_float(dtype, bits);
}

// Ends the staging of an entry. All scorers call this, and lane r brings the range of its row r.
template <class C>
__device__ __forceinline__ void publish_entry(const LogitsParams& params, LogitsStorage<C>& shared,
                                              int first_row, const indexer::Range& range,
                                              bool is_first) {
  if (threadIdx.x < params.plan.most_rows())
    store_row(params, shared, first_row + threadIdx.x, range);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  if (is_first) shared.first_queries.mark_full({});
  named_barrier(kScorersBarrier, C::kScorers);
}

template <class C>
class QueryStager {
 public:
  __device__ QueryStager(const LogitsParams& params, LogitsStorage<C>& shared, int warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup) {}

  __device__ void prefetch(plan::RowRun rows) const {
    const plan::Head head = params_.plan.head_at(threadIdx.x / kHalfHeads, lane_index());
    if (exists(head, rows)) prefetch_head(params_.problem.q, rows.first + head.row, head.number);
  }

  // Lane r of each warp brings the range of the entry's row r.
  __device__ __forceinline__ void stage(plan::RowRun rows, const indexer::Range& range) {
    if constexpr (C::kOperand != indexer::Operand::kBf16) {
      stage_heads<indexer::KeyFormat::kFp8>(rows);
    } else if (C::Key::kIsFp8 || params_.problem.q.format == indexer::KeyFormat::kMxfp4) {
      stage_heads<indexer::KeyFormat::kMxfp4>(rows);
    } else {
      stage_heads<indexer::KeyFormat::kFp8>(rows);
    }
    publish_entry(params_, shared_, rows.first, range, is_first_);
    is_first_ = false;
  }

 private:
  static constexpr int kPasses = ceil_div(2 * C::kMostTiles, C::kWarpgroups);
  static constexpr int kWeightPasses = ceil_div(kPasses, 4);

  __device__ bool exists(plan::Head head, plan::RowRun rows) const {
    return head.row < rows.count && head.number < params_.problem.heads();
  }

  // All loads are in flight together. Their instructions delay a small call's first product, so
  // the weights go apart, with a thread for each.
  template <indexer::KeyFormat kFormat>
  __device__ __forceinline__ void stage_heads(plan::RowRun rows) {
    const indexer::Queries& q = params_.problem.q;
    const int halves = uniform(2 * params_.plan.tiles_of(rows.count));
    const int place = threadIdx.x % 128 / 4;
    const int warp = threadIdx.x / kWarpThreads;
    Quarter<C::kOperand, kFormat> quarters[kPasses];
    uint32_t weight_bits[kWeightPasses] = {};
    for_each_half<kWeightPasses>(
        uniform(warp), 4 * C::kWarpgroups, halves, [&](int pass, int half) {
          const plan::Head head = params_.plan.head_at(half, lane_index());
          weight_bits[pass] =
              exists(head, rows) ? load_bits(q.weights, rows.first + head.row, head.number) : 0;
        });
    for_each_half<kPasses>(warpgroup_, C::kWarpgroups, halves, [&](int pass, int half) {
      const plan::Head head = params_.plan.head_at(half, place);
      quarters[pass].load_or_clear(exists(head, rows), q, rows.first + head.row, head.number);
    });
    if (!is_first_) named_barrier(kScorersBarrier, C::kScorers);  // the last ones are not in use
    for_each_half<kPasses>(warpgroup_, C::kWarpgroups, halves, [&](int pass, int half) {
      store_head(shared_, half, place, quarters[pass]);
    });
    for_each_half<kWeightPasses>(
        uniform(warp), 4 * C::kWarpgroups, halves, [&](int pass, int half) {
          store_weight(shared_, half, lane_index(), q.weights.dtype, weight_bits[pass]);
        });
  }

  template <int kCount, class Visit>
  static __device__ __forceinline__ void for_each_half(int first, int step, int end, Visit visit) {
    BS_UNROLL
    for (int pass = 0; pass < kCount; ++pass) {
      if (first + pass * step >= end) break;
      visit(pass, first + pass * step);
    }
  }

  const LogitsParams& params_;
  LogitsStorage<C>& shared_;
  int warpgroup_;
  bool is_first_ = true;
};

}  // namespace blockscale::gpu::sm90
