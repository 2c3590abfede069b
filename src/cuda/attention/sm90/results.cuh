// The end of a head: its normalizer, the join of a cluster's parts, and its stores.
#pragma once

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

__device__ __forceinline__ float ask_sink(const attention::SparseProblem& problem, int head) {
  return bits_float(load_or(problem.sink != nullptr && head < problem.heads, problem.sink + head,
                            float_bits(-INFINITY)));
}

// Those of a unit, spread over a warp's lanes.
template <int kHeads>
class Sinks {
 public:
  __device__ Sinks(const attention::SparseProblem& problem, const Unit& unit)
      : low_(ask_sink(problem, unit.first_head + lane_index())),
        high_(kHeads > kWarpThreads
                  ? ask_sink(problem, unit.first_head + kWarpThreads + lane_index())
                  : 0) {}

  __device__ float of(int row) const {
    return __shfl_sync(~0U, row < kWarpThreads ? low_ : high_, row);
  }

 private:
  float low_, high_;
};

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

// A whole warp calls this. Neighbouring lanes hold a quarter of a head, as bfloat16 pairs.
template <int kPairs>
__device__ __forceinline__ void store_result(const attention::SparseProblem& problem, int token,
                                             int head, int column,
                                             const uint32_t (&pairs)[kPairs]) {
  struct alignas(4 * kPairs) Values {
    uint32_t pairs[kPairs];
  };
  struct alignas(2 * kPairs) Codes {
    uint32_t words[kPairs / 2];
  };
  const attention::MutableHeadsView& out = problem.result.out;
  const MutableFp8View& fp8 = problem.result.fp8;
  if (out.data != nullptr) {
    Values values;
    BS_UNROLL
    for (int i = 0; i < kPairs; ++i) values.pairs[i] = pairs[i];
    *reinterpret_cast<Values*>(static_cast<uint16_t*>(out.data) + token * out.token_stride +
                               head * out.head_stride + column) = values;
  }
  if (fp8.codes == nullptr) return;
  const InputScale scale = input_scale(amax_over<kQuarterColumns / 2 / kPairs>(pairs));
  const auto encode = [&](uint32_t pair) -> uint32_t {
    const float2 two = unpack_pair(pair);
    return __nv_cvt_float2_to_fp8x2({two.x * scale.inverse, two.y * scale.inverse}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  Codes codes;
  BS_UNROLL
  for (int i = 0; i < kPairs / 2; ++i) {
    const uint32_t word = encode(pairs[2 * i]) | encode(pairs[2 * i + 1]) << 16;
    codes.words[i] = is_finite(scale.value) ? word : 0;
  }
  const int place = head * attention::kEntrySize + column;
  *reinterpret_cast<Codes*>(fp8.codes + token * fp8.code_row_stride + place) = codes;
  if (column % kQuarterColumns == 0) {
    static_cast<float*>(fp8.scales)[token * fp8.scale_row_stride +
                                    place / kQuarterColumns * fp8.scale_column_stride] =
        scale.value;
  }
}

// What one block of a cluster has summed.
template <int kHeads>
struct Part {
  static constexpr int kRowValues = attention::kEntrySize + 8;  // spreads heads over the banks
  alignas(16) float sums[kHeads][kRowValues];
  Totals totals[kHeads];
};

// Adds up the parts of up to kRanks blocks in their order, and stores the results. The cluster's
// `warps` take pieces of a head in turn.
template <int kRanks, int kHeads>
__device__ __forceinline__ void join_parts(const AttentionParams& params, const Unit& unit,
                                           const Part<kHeads>& part, const Sinks<kHeads>& sinks,
                                           const Rotation& rotation, int warp, int warps) {
  constexpr int kPieceQuarters = kRanks <= 2 ? 4 : kRanks <= 4 ? 2 : 1;
  constexpr int kPieces = kQuarters / kPieceQuarters;
  const attention::SparseProblem& problem = params.problem;
  const int lane = lane_index();
  const auto from = [](const auto& local, int rank) {
    return *(kRanks == 1 ? &local : in_rank(&local, rank));
  };
  for (int piece = warp; piece < unit.heads * kPieces; piece += warps) {
    const int row = piece / kPieces;
    const int head = unit.first_head + row;
    const int first_column = piece % kPieces * kPieceQuarters * kQuarterColumns + 4 * lane;
    const float sink = sinks.of(row);
    Totals own = {kLowestScore, 0};
    if (lane % kRanks < params.splits) own = from(part.totals[row], lane % kRanks);
    float4 values[kRanks][kPieceQuarters] = {};
    BS_UNROLL
    for (int rank = 0; rank < kRanks; ++rank) {
      BS_UNROLL
      for (int i = 0; i < kPieceQuarters; ++i) {
        const float& first = part.sums[row][first_column + i * kQuarterColumns];
        if (rank <= kRanks / 2 || rank < params.splits)
          values[rank][i] = from(reinterpret_cast<const float4&>(first), rank);
      }
    }
    const float maximum = max_over<kRanks>(own.maximum);
    const float share = fast_exp2(own.maximum - maximum);
    const Totals all = {maximum, sum_over<kRanks>(own.sum * share)};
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
        if (i == kPieceQuarters - 1 && problem.unrotate) {
          const int pair = (column / 2 + j) % attention::kRotaryPairs;
          const float cosine = rotation.cosine(pair);
          const float sine = rotation.sine(pair);
          if (column >= attention::kCodes) attention::rotate(a, b, cosine, -sine);
        }
        pairs[j] = bf16_pair(a, b);
      }
      store_result(problem, unit.token, head, column, pairs);
    }
  }
}

// Every thread of the cluster calls these.
__device__ __forceinline__ void wait_for_parts() {
  release_shared_memory();
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  cuda::ptx::barrier_cluster_wait();
}

// A block's memory must stay until the others have read it.
__device__ __forceinline__ void wait_for_readers() {
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  cuda::ptx::barrier_cluster_wait();
}

}  // namespace blockscale::gpu::sm90
