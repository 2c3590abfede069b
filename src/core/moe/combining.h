// The shared expert's down product, which also does the combine's work.
#pragma once

#include "core/gemm/linear.h"
#include "core/moe/workspace.h"

namespace blockscale {

// What a token's sum holds before the shared expert's result: each slot's row of `results`, times
// `scale` times its weight.
struct RoutedTerms {
  static constexpr int kMostSlots = 8;

  MatrixView results;  // bfloat16, in rows aligned to 16 bytes
  const RowPlace* places;
  MatrixView weights;
  float scale;
};

namespace gpu {

// Writes those sums to the product's `out`, with the bits that the product and the combine give
// apart. False if no kernel gains by that; nothing is launched then.
bool try_combining(const Target& target, const LinearProblem& product, const RoutedTerms& terms);

}  // namespace gpu
}  // namespace blockscale
