// A validated call of dequantize.
#pragma once

#include <variant>

#include "blockscale/views.h"
#include "core/target.h"

namespace blockscale {

// The source is not empty.
struct DequantizeProblem {
  std::variant<QuantizedView, Fp8View> source;
  MutableMatrixView out;
  double* doubles;  // if set, the contiguous output in place of `out`
};

namespace cpu {
void run(const Target& target, const DequantizeProblem& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const DequantizeProblem& problem);
}  // namespace gpu

}  // namespace blockscale
