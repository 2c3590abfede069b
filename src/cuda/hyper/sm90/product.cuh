// A warp's 32 columns of fn, and their product with the streams of a tile.
//
// Tokens are the N of mma.sync, so a lane's run of columns is its B operand as it is: the order of
// a sum's terms is free. A holds 8 rows of fn twice, as their first 8 bits and as their next 8.
#pragma once

#include "cuda/hyper/columns.cuh"
#include "cuda/sm90/ring.cuh"
#include "plan/hyper_plan.h"

namespace blockscale::gpu::sm90 {

inline constexpr int kTileTokens = plan::HyperPlan::kTokens;
inline constexpr int kTokenLanes = kWarpThreads / kTileTokens;

__device__ __forceinline__ int token_of_lane() { return lane_index() / kTokenLanes; }
__device__ __forceinline__ int quarter_of_lane() { return lane_index() % kTokenLanes; }

__device__ __forceinline__ float from_quarter(float value, int quarter) {
  return __shfl_sync(~0U, value, quarter, kTokenLanes);
}

template <class Value, class Combine>
__device__ __forceinline__ Value over_quarters(Value value, Combine combine) {
  BS_UNROLL
  for (int distance = 1; distance < kTokenLanes; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

// The sums of some columns. Blocks send them to each other four at a time.
struct alignas(16) TileSums {
  float mixes[kTileTokens][hyper::kMixes];
  float squares[kTileTokens];
  float x_squares[kTileTokens];  // of the tile before
};

// The tokens times themselves, whose diagonal has their squares.
class Squares {
 public:
  __device__ __forceinline__ void add(const Run& run) {
    mma_bf16(gram_, {run.pairs[0], 0, run.pairs[1], 0}, run.pairs[0], run.pairs[1]);
    mma_bf16(gram_, {run.pairs[2], 0, run.pairs[3], 0}, run.pairs[2], run.pairs[3]);
  }

  // Of this lane's token, in one of its lanes.
  __device__ float own() const { return token_of_lane() % 2 == 0 ? gram_[0] : gram_[1]; }
  static __device__ void store(float own, float (&out)[kTileTokens]) {
    if (token_of_lane() / 2 == quarter_of_lane()) out[token_of_lane()] = own;
  }

 private:
  float gram_[4] = {};
};

inline constexpr int kBands = hyper::kMixes / 8;

// A lane's part of a warp's TileSums: one row of each band, for two tokens.
struct LaneSums {
  float mixes[kBands][2];
  float squares;

  __device__ __forceinline__ void store(TileSums& out) const {
    BS_UNROLL
    for (int band = 0; band < kBands; ++band) {
      BS_UNROLL
      for (int i = 0; i < 2; ++i)
        out.mixes[2 * quarter_of_lane() + i][8 * band + token_of_lane()] = mixes[band][i];
    }
    Squares::store(squares, out.squares);
  }
};

class WarpFn {
 public:
  // Each stream is one group of copies. Other values of fn stand in for what it lacks: such rows'
  // sums are not used, and such columns meet zeros.
  __device__ __forceinline__ void start_loading(const MatrixView& fn, int first_column) {
    constexpr int kStepRows = kWarpThreads / kPieces;
    static_assert(kStepRows == hyper::kStreams, "the head has one step");
    const int width = static_cast<int>(fn.columns) / hyper::kStreams;
    const int piece = lane_index() % kPieces;
    const int first_row = lane_index() / kPieces;
    const int64_t step_stride = fn.rows > kStepRows ? kStepRows * fn.row_stride : 0;
    const float* first = static_cast<const float*>(fn.data) + first_row * fn.row_stride +
                         (first_column < width ? first_column : 0) + 4 * piece;
    BS_UNROLL
    for (int stream = 0; stream < hyper::kStreams; ++stream, first += width) {
      const float* source = first;
      BS_UNROLL
      for (int row = 0; row < hyper::kMixes; row += kStepRows, source += step_stride)
        copy_or_zero(&pieces_[stream][row + first_row][piece ^ first_row % 2], source, true);
      commit_copies();
    }
  }

  // Each lane turns the pieces that it will multiply into A operands.
  __device__ __forceinline__ void finish_loading() {
    split_stream<0>();
    split_stream<1>();
    split_stream<2>();
    split_stream<3>();
  }

  static __device__ __forceinline__ void prefetch(const MatrixView& fn, int first_column) {
    const int width = static_cast<int>(fn.columns) / hyper::kStreams;
    if (lane_index() >= fn.rows || first_column >= width) return;
    const float* row = static_cast<const float*>(fn.data) + lane_index() * fn.row_stride;
    BS_UNROLL
    for (int stream = 0; stream < hyper::kStreams; ++stream)
      prefetch_to_l2(row + stream * width + first_column);
  }

  __device__ __forceinline__ LaneSums multiply(const StreamRuns& streams) {
    Sums sums = {};
    BS_UNROLL
    for (int stream = 0; stream < hyper::kStreams; ++stream)
      add(stream, streams.runs[stream], sums);
    LaneSums own{.squares = sums.squares.own()};
    BS_UNROLL
    for (int band = 0; band < kBands; ++band) {
      BS_UNROLL
      for (int i = 0; i < 2; ++i)
        own.mixes[band][i] = sums.mixes[band][i] + sums.mixes[band][i + 2];
    }
    return own;
  }

 private:
  static constexpr int kPieces = plan::HyperPlan::kWarpColumns / 4;

  struct Sums {
    float mixes[kBands][4];
    Squares squares;
  };

  __device__ __forceinline__ uint4& own_piece(int stream, int band, int half) {
    const int row = token_of_lane();
    return pieces_[stream][8 * band + row][(2 * quarter_of_lane() + half) ^ row % 2];
  }

  static __device__ __forceinline__ void split(uint32_t& first, uint32_t& second) {
    const uint32_t high = __byte_perm(first, second, 0x7632);
    second = bf16_pair(bits_float(first) - bits_float(first & 0xFFFF0000),
                       bits_float(second) - bits_float(second & 0xFFFF0000));
    first = high;
  }

  template <int kStream>
  __device__ __forceinline__ void split_stream() {
    wait_for_copies<hyper::kStreams - 1 - kStream>();
    __syncwarp();
    uint4 fours[2 * kBands];
    BS_UNROLL
    for (int i = 0; i < 2 * kBands; ++i) fours[i] = own_piece(kStream, i / 2, i % 2);
    BS_UNROLL
    for (int i = 0; i < 2 * kBands; ++i) {
      split(fours[i].x, fours[i].y);
      split(fours[i].z, fours[i].w);
      own_piece(kStream, i / 2, i % 2) = fours[i];
    }
  }

  __device__ __forceinline__ void add(int stream, const Run& run, Sums& sums) {
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t* b = &run.pairs[2 * half];
      BS_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const uint4 a = own_piece(stream, band, half);
        mma_bf16(sums.mixes[band], {a.x, a.y, a.z, a.w}, b[0], b[1]);
      }
    }
    sums.squares.add(run);
  }

  // Odd rows swap their pieces in pairs, so that two rows are read from different banks.
  uint4 pieces_[hyper::kStreams][hyper::kMixes][kPieces];
};

}  // namespace blockscale::gpu::sm90
