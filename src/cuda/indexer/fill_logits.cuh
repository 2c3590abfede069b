// Sets the logits that a row does not see to -infinity.
#pragma once

#include "core/indexer/problems.h"

namespace blockscale::gpu {

// Every warp of a one-dimensional grid calls this, and takes runs of columns.
__device__ __forceinline__ void fill_unseen(const indexer::LogitsProblem& problem) {
  constexpr int kRun = 2048;
  if (!problem.fill) return;
  const int runs = ceil_div(problem.columns, kRun);
  const int warps = gridDim.x * blockDim.x / 32;
  const int first = threadIdx.x / 32 * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (int row = first / runs, run = first % runs; row < problem.rows();) {
    const indexer::Range range = problem.ranges.of(row);
    const int origin = problem.origin(range);
    const int end = smaller((run + 1) * kRun, problem.columns);
    float* out = problem.out + row * problem.out_stride;
    const auto fill = [&](int from, int to) {
#pragma unroll 2
      for (int column = from + threadIdx.x % 32; column < to; column += 32) out[column] = -INFINITY;
    };
    fill(run * kRun, smaller(range.start - origin, end));
    fill(larger(range.end - origin, run * kRun), end);
    row += (run + warps) / runs;
    run = (run + warps) % runs;
  }
}

}  // namespace blockscale::gpu
