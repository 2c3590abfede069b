// The product that mixes DeepSeek-V4's residual streams, before its input is normalized.
#pragma once

#include <cstdint>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

inline constexpr std::int64_t kMaxPrenormSplits = 4096;

// K is cut into `splits` parts, which run side by side; the caller adds up their results. Both
// inputs have rows of a multiple of 8 values, aligned to 16 bytes.
struct PrenormArguments {
  MatrixView x;               // bfloat16 [M, K]
  MatrixView weight;          // float32 [N, K]. A GPU uses 16 bits of each value.
  float* products = nullptr;  // [splits, M, N], of x and the weight's transpose
  float* squares = nullptr;   // [splits, M], the sums of x's
  std::int64_t splits = 1;
};

void prenorm_linear(const Context& context, const PrenormArguments& arguments);

}  // namespace blockscale
