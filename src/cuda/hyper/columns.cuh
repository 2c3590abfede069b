// Eight neighbouring columns of a token, as a thread holds them.
#pragma once

#include "core/hyper/mixing.h"
#include "cuda/device/chunks.cuh"

namespace blockscale::gpu {

inline constexpr int kRun = 8;

// In bfloat16.
struct alignas(16) Run {
  uint32_t pairs[kRun / 2];

  __device__ float operator[](int i) const {
    return bits_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xFFFF0000);
  }

  template <class Value>
  static __device__ __forceinline__ Run rounded(Value value) {
    Run run;
    BS_UNROLL
    for (int i = 0; i < kRun; i += 2) run.pairs[i / 2] = bf16_pair(value(i), value(i + 1));
    return run;
  }
};

template <Access kAccess>
__device__ __forceinline__ Run load_run(const BasicMatrixView<kAccess>& view, int64_t token,
                                        int column, bool exists = true) {
  const uint4 four = load_or_zero(exists, address<true>(view, token, column));
  return {{four.x, four.y, four.z, four.w}};
}

__device__ __forceinline__ void store_run(const MutableMatrixView& view, int64_t token, int column,
                                          const Run& run, bool exists = true) {
  store_if(exists, address<true>(view, token, column),
           uint4{run.pairs[0], run.pairs[1], run.pairs[2], run.pairs[3]});
}

// The same columns of all four streams.
struct StreamRuns {
  Run runs[hyper::kStreams];

  __device__ __forceinline__ void load(const MatrixView& streams, int64_t token, int column,
                                       bool exists = true) {
    const int width = static_cast<int>(streams.columns) / hyper::kStreams;
    BS_UNROLL
    for (int i = 0; i < hyper::kStreams; ++i)
      runs[i] = load_run(streams, token, i * width + column, exists);
  }

  __device__ __forceinline__ void store(const MutableMatrixView& streams, int64_t token, int column,
                                        bool exists = true) const {
    const int width = static_cast<int>(streams.columns) / hyper::kStreams;
    BS_UNROLL
    for (int i = 0; i < hyper::kStreams; ++i)
      store_run(streams, token, i * width + column, runs[i], exists);
  }

  __device__ __forceinline__ StreamRuns mixed(const hyper::TokenGates& gates, const Run& y) const {
    StreamRuns result;
    BS_UNROLL
    for (int c = 0; c < kRun; c += 2) {
      const float even[] = {runs[0][c], runs[1][c], runs[2][c], runs[3][c]};
      const float odd[] = {runs[0][c + 1], runs[1][c + 1], runs[2][c + 1], runs[3][c + 1]};
      BS_UNROLL
      for (int j = 0; j < hyper::kStreams; ++j)
        result.runs[j].pairs[c / 2] =
            bf16_pair(gates.mix(j, y[c], even), gates.mix(j, y[c + 1], odd));
    }
    return result;
  }

  __device__ __forceinline__ Run collapsed(const float (&pre)[hyper::kStreams]) const {
    return Run::rounded([&](int c) {
      return hyper::collapse(pre, {runs[0][c], runs[1][c], runs[2][c], runs[3][c]});
    });
  }
};

__device__ __forceinline__ float add_squares(float sum, const Run& run) {
  BS_UNROLL
  for (int c = 0; c < kRun; ++c) sum = fmaf(run[c], run[c], sum);
  return sum;
}

}  // namespace blockscale::gpu
