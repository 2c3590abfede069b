// The end of a head: its normalizer, the join of a cluster's parts, and its stores.
#pragma once

#include <bit>
#include <numbers>

#include "core/quantize/quantizer.h"
#include "cuda/attention/sm90/lists.cuh"
#include "cuda/attention/sm90/numbers.cuh"

namespace blockscale::gpu::sm90 {

inline constexpr int kQuarterColumns = 128;  // of a head; in the result they share an FP8 scale
inline constexpr int kQuarters = attention::kEntrySize / kQuarterColumns;

// Clusters lie along x, and take tokens. A block that has no other is a cluster too.
__device__ __forceinline__ int first_token() { return cuda::ptx::get_sreg_clusterid_x(); }
__device__ __forceinline__ int token_step() { return cuda::ptx::get_sreg_nclusterid_x(); }
__device__ __forceinline__ int split_rank() { return cuda::ptx::get_sreg_cluster_ctarank(); }

// A token, and those of its heads that this block takes. A whole warp makes one, which keeps ptxas
// from holding every address of a result in registers.
struct Unit {
  int token;
  int first_head;
  int heads;  // that exist

  __device__ Unit(const AttentionParams& params, int token, int block_heads)
      : token(token),
        first_head(uniform(blockIdx.y * block_heads)),
        heads(smaller(params.problem.heads - first_head, block_heads)) {}
};

__device__ __forceinline__ const uint16_t* query_of(const attention::SparseProblem& problem,
                                                    int token, int head) {
  return static_cast<const uint16_t*>(problem.q.data) + token * problem.q.token_stride +
         head * problem.q.head_stride;
}

__device__ __forceinline__ void prefetch_query(const attention::SparseProblem& problem,
                                               const Unit& unit, int head) {
  if (head < unit.heads) {
    prefetch_bytes_to_l2(query_of(problem, unit.token, unit.first_head + head),
                         2 * attention::kEntrySize);
  }
}

// The whole block calls this, before the prior kernel has ended. Returns the lane's fact.
__device__ __forceinline__ const uint32_t* prefetch_first_token(const AttentionParams& params,
                                                                const Unit& unit, int warp) {
  const uint32_t* fact = Facts::address(params, unit.token);
  if (fact != nullptr) prefetch_to_l2(fact);
  if (warp == 1) {
    prefetch_lists(params, unit.token);
    if (params.problem.sink != nullptr) prefetch_to_l2(params.problem.sink + unit.first_head);
  } else if (warp > 1 && split_rank() == 0) {
    prefetch_query(params.problem, unit, threadIdx.x - 2 * kWarpThreads);
  }
  return fact;
}

__device__ __forceinline__ float ask_sink(const attention::SparseProblem& problem, int head) {
  return bits_float(load_or(problem.sink != nullptr && head < problem.heads, problem.sink + head,
                            float_bits(-INFINITY)));
}

// A head's softmax over some of its entries.
struct alignas(8) Totals {
  float maximum;
  float sum;

  // What turns the weighted sum of all entries into the result.
  __device__ float normalizer(float sink) const {
    const float all = sum + fast_exp2(fmaf(sink, std::numbers::log2e_v<float>, -maximum));
    return sum == 0 ? 0 : fast_reciprocal(all);
  }

  __device__ void store(const attention::SparseProblem& problem, int token, int head) const {
    constexpr float kLn2 = std::numbers::ln2_v<float>;
    const int64_t index = int64_t{token} * problem.heads + head;
    if (problem.result.lse != nullptr) problem.result.lse[index] = (maximum + __log2f(sum)) * kLn2;
    if (problem.result.max_logits != nullptr)
      problem.result.max_logits[index] = sum == 0 ? -INFINITY : sum > 0 ? maximum * kLn2 : sum;
  }
};

// Four FP8 codes.
__device__ __forceinline__ uint32_t encode_pairs(uint32_t first, uint32_t second,
                                                 const InputScale& scale) {
  const auto encode = [&](uint32_t pair) -> uint32_t {
    const float2 two = unpack_pair(pair);
    return __nv_cvt_float2_to_fp8x2({two.x * scale.inverse, two.y * scale.inverse}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  const uint32_t word = encode(first) | encode(second) << 16;
  return is_finite(scale.value) ? word : 0;
}

// `place` counts a token's values.
__device__ __forceinline__ void store_scale(const MutableFp8View& fp8, int token, uint32_t place,
                                            const InputScale& scale) {
  static_cast<float*>(fp8.scales)[token * fp8.scale_row_stride +
                                  place / kQuarterColumns * fp8.scale_column_stride] = scale.value;
}

// A warp stores a quarter of a head, which its lanes hold as bfloat16 pairs.
__device__ __forceinline__ void store_result(const attention::SparseProblem& problem, int token,
                                             int head, int column, const uint32_t (&pairs)[2]) {
  const attention::MutableHeadsView& out = problem.result.out;
  const MutableFp8View& fp8 = problem.result.fp8;
  if (out.data != nullptr) {
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + token * out.token_stride +
                              head * out.head_stride + column) = {pairs[0], pairs[1]};
  }
  if (fp8.codes == nullptr) return;
  const InputScale scale = input_scale(amax_over<kWarpThreads>(pairs));
  const int place = head * attention::kEntrySize + column;
  *reinterpret_cast<uint32_t*>(fp8.codes + token * fp8.code_row_stride + place) =
      encode_pairs(pairs[0], pairs[1], scale);
  if (column % kQuarterColumns == 0) store_scale(fp8, token, place, scale);
}

// What a block knows of its unit after the last tile, beside the sums.
template <int kHeads>
struct alignas(16) Ending {
  float2 angles[attention::kRotaryPairs];  // cosine and sine
  Totals totals[kHeads];
  float sinks[kHeads];
};

// The padding spreads the heads that half a warp writes over the banks.
template <int kPadding>
struct alignas(16) HeadSums {
  float values[attention::kEntrySize + kPadding];
};

// Adds up the parts of up to kRanks blocks in their order, and stores the results. There are more
// than half as many. The cluster's `warps` take pieces of a head in turn.
template <int kRanks, int kHeads, int kPadding>
__device__ __forceinline__ void join_parts(const AttentionParams& params, const Unit& unit,
                                           const Ending<kHeads>& ending,
                                           const HeadSums<kPadding>* rows, int warp, int warps) {
  constexpr int kPieceQuarters = kRanks <= 2 ? 4 : kRanks <= 5 ? 2 : 1;
  constexpr int kPieces = kQuarters / kPieceQuarters;
  constexpr int kLanes = std::bit_ceil(unsigned{kRanks});
  const attention::SparseProblem& problem = params.problem;
  const int lane = fresh_lane();
  const auto from = [](const auto& local, int rank) {
    return *(kRanks == 1 ? &local : in_rank(&local, rank));
  };
#pragma unroll 1
  for (int piece = warp; piece < unit.heads * kPieces; piece += warps) {
    const int row = piece / kPieces;
    const int head = unit.first_head + row;
    const int first_column = piece % kPieces * kPieceQuarters * kQuarterColumns + 4 * lane;
    const float sink = ending.sinks[row];
    Totals own = {kLowestScore, 0};
    if (kRanks <= 2 || lane % kLanes < params.splits) own = from(ending.totals[row], lane % kLanes);
    float4 values[kRanks][kPieceQuarters] = {};
    BS_UNROLL
    for (int rank = 0; rank < kRanks; ++rank) {
      BS_UNROLL
      for (int i = 0; i < kPieceQuarters; ++i) {
        const float& first = rows[row].values[first_column + i * kQuarterColumns];
        if (rank <= kRanks / 2 || rank < params.splits)
          values[rank][i] = from(reinterpret_cast<const float4&>(first), rank);
      }
    }
    const float maximum = max_over<kLanes>(own.maximum);
    const float share = kRanks == 1 ? 1 : fast_exp2(own.maximum - maximum);
    const Totals all = {maximum, sum_over<kLanes>(own.sum * share)};
    const float normalizer = all.normalizer(sink);
    if (first_column == 0) all.store(problem, unit.token, head);
    BS_UNROLL
    for (int i = 0; i < kPieceQuarters; ++i) {
      float sums[4] = {};
      BS_UNROLL
      for (int rank = 0; rank < kRanks; ++rank) {
        const float factor = kRanks == 1 ? 1 : __shfl_sync(~0U, share, rank);
        const float4& four = values[rank][i];
        sums[0] = fmaf(four.x, factor, sums[0]);
        sums[1] = fmaf(four.y, factor, sums[1]);
        sums[2] = fmaf(four.z, factor, sums[2]);
        sums[3] = fmaf(four.w, factor, sums[3]);
      }
      const int column = first_column + i * kQuarterColumns;
      uint32_t pairs[2];
      BS_UNROLL
      for (int j = 0; j < 2; ++j) {
        float a = sums[2 * j] * normalizer;
        float b = sums[2 * j + 1] * normalizer;
        if (i == kPieceQuarters - 1 && problem.unrotate && column >= attention::kCodes) {
          const float2 angle = ending.angles[(column - attention::kCodes) / 2 + j];
          attention::rotate(a, b, angle.x, -angle.y);
        }
        pairs[j] = bf16_pair(a, b);
      }
      store_result(problem, unit.token, head, column, pairs);
    }
  }
}

__device__ __forceinline__ void wait_for_cluster() {
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  cuda::ptx::barrier_cluster_wait();
}

// Each block has written its part, at the same addresses. `warps` of each call this.
template <int kMostRanks, int kHeads, int kPadding>
__device__ __forceinline__ void join_cluster(const AttentionParams& params, const Unit& unit,
                                             const Ending<kHeads>& ending,
                                             const HeadSums<kPadding>* rows, int warp, int warps) {
  static_assert(kMostRanks == 5 || kMostRanks == 10);
  const int splits = params.splits;
  const int first = warp * splits + split_rank();
  release_shared_memory();
  wait_for_cluster();
  if (splits == 2) {
    join_parts<2>(params, unit, ending, rows, first, warps * splits);
  } else if (kMostRanks == 5 || splits <= 5) {
    join_parts<5>(params, unit, ending, rows, first, warps * splits);
  } else {
    join_parts<kMostRanks>(params, unit, ending, rows, first, warps * splits);
  }
  wait_for_cluster();  // a block's memory must stay until the others have read it
}

// The other warps call this.
__device__ __forceinline__ void stand_by_join(const AttentionParams& params) {
  if (params.splits == 1) return;
  wait_for_cluster();
  wait_for_cluster();
}

}  // namespace blockscale::gpu::sm90
