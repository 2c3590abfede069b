// The padding around an indexed product.
#pragma once

#include "blockscale/padded.h"
#include "core/gemm/linear.h"

namespace blockscale {

// Writes the index that the groups' ends stand for. A run belongs to the first group that ends
// beyond its start. There is a row.
struct MarkRowsProblem {
  const std::int32_t* ends;
  int groups;
  int rows;
  std::int32_t* index;
};

// The product is under Grouping::kIndexed, and may have no group. `zeros` is not kNone.
struct ZeroPaddedProblem {
  LinearProblem product;
  Zeros zeros;
};

namespace cpu {
void run(const Target& target, const MarkRowsProblem& problem);
void run(const Target& target, const ZeroPaddedProblem& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const MarkRowsProblem& problem);
void run(const Target& target, const ZeroPaddedProblem& problem);
}  // namespace gpu

}  // namespace blockscale
