// The warps with columns. A thread has 8 of one token's, in all four streams.
//
// In turn n it mixes tile n and multiplies it by fn, while the courier adds up turn n - 1. With
// those totals it collapses tile n - 1, gives the courier its parts, and stores the x of tile n
// - 2.
#pragma once

#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"
#include "cuda/hyper/sm90/block.cuh"

namespace blockscale::gpu::sm90 {

// What a thread reads for a tile. A token's lanes each hold the gates of one new stream.
struct TileInput {
  StreamRuns streams;
  Run y;
  float post;
  float comb[kStreams];

  __device__ __forceinline__ void load(const hyper::CollapseProblem& problem, int token,
                                       int column) {
    const bool exists = token < problem.tokens() && column < problem.width();
    const bool is_updated = exists && problem.has_update();
    const hyper::Gates& gates = problem.update.gates;
    streams.load(problem.streams, token, column, exists);
    y = load_run(problem.update.y, token, column, is_updated);
    post = is_updated ? gates.post[int64_t{token} * kStreams + quarter_of_lane()] : 0;
    const float* first = gates.comb + int64_t{token} * hyper::kCombValues + quarter_of_lane();
    BS_UNROLL
    for (int i = 0; i < kStreams; ++i) comb[i] = is_updated ? first[i * kStreams] : 0;
  }

  static __device__ __forceinline__ void prefetch(const hyper::CollapseProblem& problem,
                                                  int64_t token, int column) {
    if (token >= problem.tokens() || column >= problem.width()) return;
    const int64_t row = token * kStreams + quarter_of_lane();
    const int first = column - quarter_of_lane() * kRun;
    prefetch_to_l2(
        address<true>(problem.streams, token, quarter_of_lane() * problem.width() + first));
    if (!problem.has_update()) return;
    prefetch_to_l2(address<true>(problem.update.y, token, column));
    if (threadIdx.x >= kWarpThreads) return;
    prefetch_to_l2(problem.update.gates.post + row);
    prefetch_to_l2(problem.update.gates.comb + row * kStreams);
  }

  __device__ __forceinline__ StreamRuns mixed() const {
    hyper::TokenGates gates;
    BS_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      gates.post[j] = from_quarter(post, j);
      BS_UNROLL
      for (int i = 0; i < kStreams; ++i) gates.comb[kStreams * i + j] = from_quarter(comb[i], j);
    }
    return streams.mixed(gates, y);
  }
};

template <int kWarps>
class Collapser {
 public:
  using Block = HyperBlock<kWarps>;

  __device__ Collapser(const HyperParams& params, Block& block)
      : problem_(params.problem), params_(params), block_(block) {}

  __device__ __forceinline__ void run() const {
    TileInput input = {};
    StreamRuns before = {};
    Run plain = {};
    prefetch();
    cuda::ptx::barrier_cluster_wait();
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      // Here, so that what the loop works out in advance comes before the wait. The zeros free
      // their registers meanwhile.
      if (turn == 0) begin(input), before = {}, plain = {};
      const bool has_tile = tokens_of(params_, turn) > 0;
      StreamRuns streams = input.streams;
      if (has_tile && problem_.has_update()) {
        streams = input.mixed();
        streams.store(problem_.update.out, token(turn), column(), exists(turn));
      }
      LaneSums sums = {};
      if (has_tile) sums = block_.fn[warp()].multiply(streams);
      if (tokens_of(params_, turn + 1) > 0) {
        input.load(problem_, token(turn + 1), column());
        TileInput::prefetch(problem_, token(turn + 2), column());
      } else {
        input = {};
      }
      if (turn == 0) {
        hand_over(sums);
      } else {
        block_.total_ring.wait_until_full({0, (turn - 1U) & 1});
        __syncwarp();
        const float factor = block_.x_factors[token_of_lane()];
        const uint32_t amax = block_.amax[warp() / HyperPlan::kScaleWarps][token_of_lane()];
        const Run older = plain;
        const bool has_ended = tokens_of(params_, turn - 1) <= 0;
        if (!has_ended) plain = collapse(before), hand_over(sums);
        if (turn > 1) store_x(older, factor, amax, turn - 2);
        if (has_ended) break;
      }
      before = streams;
    }
  }

 private:
  static __device__ int warp() { return threadIdx.x / kWarpThreads; }
  static __device__ int first_column() {
    return blockIdx.x * Block::kColumns + warp() * HyperPlan::kWarpColumns;
  }
  static __device__ int column() { return first_column() + quarter_of_lane() * kRun; }
  static __device__ int token(int turn) { return first_token_of(turn) + token_of_lane(); }
  __device__ bool exists(int turn) const {
    return token(turn) < problem_.tokens() && column() < problem_.width();
  }

  __device__ __forceinline__ void prefetch() const {
    if (params_.constant_fn) {
      block_.fn[warp()].start_loading(problem_.mixer.fn, first_column());
    } else if (blockIdx.y == 0) {
      WarpFn::prefetch(problem_.mixer.fn, first_column());
    }
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) TileInput::prefetch(problem_, token(turn), column());
  }

  __device__ __forceinline__ void begin(TileInput& input) const {
    if (!params_.constant_fn) {
      begin_kernel();
      input.load(problem_, token(0), column());
      block_.fn[warp()].start_loading(problem_.mixer.fn, first_column());
    }
    block_.fn[warp()].finish_loading();
    if (params_.constant_fn) {
      begin_kernel();
      input.load(problem_, token(0), column());
    }
  }

  __device__ __forceinline__ void weigh(const Run& plain, float (&values)[kRun]) const {
    const float* weights = block_.norm_weight + column() - blockIdx.x * Block::kColumns;
    BS_UNROLL
    for (int c = 0; c < kRun; c += 4) {
      const float4 four = *reinterpret_cast<const float4*>(weights + c);
      values[c] = four.x * plain[c], values[c + 1] = four.y * plain[c + 1];
      values[c + 2] = four.z * plain[c + 2], values[c + 3] = four.w * plain[c + 3];
    }
  }

  // The norm's weight comes first. Then one factor is left, which keeps the largest value the
  // largest, so FP8's scale needs no turn of its own.
  __device__ __forceinline__ Run collapse(const StreamRuns& streams) const {
    const float4 pre = *reinterpret_cast<const float4*>(block_.pre[token_of_lane()]);
    const Run plain = streams.collapsed({pre.x, pre.y, pre.z, pre.w});
    Squares squares;
    squares.add(plain);
    Squares::store(squares.own(), block_.parts[warp()].x_squares);
    if (problem_.has_fp8()) {
      float values[kRun];
      weigh(plain, values);
      uint32_t amax = 0;
      BS_UNROLL
      for (const float value : values) amax = larger(amax, magnitude_bits(value));
      amax = over_quarters(amax, larger<uint32_t>);
      if (quarter_of_lane() == 0) block_.amax_parts[warp()][token_of_lane()] = amax;
    }
    return plain;
  }

  __device__ __forceinline__ void hand_over(const LaneSums& sums) const {
    sums.store(block_.parts[warp()]);
    arrive_on_named_barrier(Block::kHasParts, Block::kTurnThreads);
  }

  __device__ __forceinline__ void store_x(const Run& plain, float factor, uint32_t amax,
                                          int turn) const {
    float values[kRun];
    weigh(plain, values);
    const Run x = Run::rounded([&](int c) { return values[c] * factor; });
    store_run(problem_.input.x, token(turn), column(), x, exists(turn));
    if (problem_.has_fp8() && exists(turn)) store_codes(x, bits_float(amax) * factor, turn);
  }

  __device__ __forceinline__ void store_codes(const Run& x, float amax, int turn) const {
    const MutableFp8View& out = problem_.input.fp8;
    const InputScale scale = input_scale(bf16_pair(0, amax) & kMagnitudeMask);
    const float values[kChunk] = {x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
    const uint4 codes = encode_fp8(values, scale.value, scale.inverse);
    *reinterpret_cast<uint2*>(out.codes + token(turn) * out.code_row_stride + column()) = {codes.x,
                                                                                           codes.y};
    if (column() % 128 == 0) store_block_scale(out, token(turn), column(), scale.value);
  }

  const hyper::CollapseProblem& problem_;
  const HyperParams& params_;
  Block& block_;
};

}  // namespace blockscale::gpu::sm90
