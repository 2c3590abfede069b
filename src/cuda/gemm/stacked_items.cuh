// A flat grid over the rows of a product's x that may be used, in each matrix of its stack.
#pragma once

#include "core/gemm/groups.h"
#include "cuda/device/elementwise.cuh"

namespace blockscale::gpu {

// For for_each_stacked_item(). It is sized for twice the expected tokens.
inline Grid stacked_grid(const Groups& groups, const Items& items) {
  const int64_t tokens = groups.kind == Grouping::kMasked
                             ? smaller<int64_t>(groups.tokens, int64_t{2} * groups.expected_tokens)
                             : groups.tokens;
  Grid grid = flat_grid(tokens * items.per_row);
  grid.blocks.y = smaller(groups.matrices(), 65535);
  return grid;
}

// Calls visit(matrix, row, position) for this thread's share of the rows of x that may be used.
template <class Visit>
__device__ __forceinline__ void for_each_stacked_item(const Groups& groups, Items items,
                                                      Visit visit) {
#pragma unroll 1
  for (int matrix = blockIdx.y; matrix < groups.matrices(); matrix += gridDim.y) {
    items.count = uint64_t{items.per_row} * groups.tokens_in(matrix);
    for_each_item(items,
                  [&](int64_t row, int64_t position) { visit(int64_t{matrix}, row, position); });
  }
}

}  // namespace blockscale::gpu
