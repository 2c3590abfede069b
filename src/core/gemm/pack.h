// Validated calls that pack a weight for the GEMMs, and unpack it. Each weight has a row.
#pragma once

#include <optional>

#include "core/gemm/packable.h"
#include "core/target.h"

namespace blockscale {

// Its result is the number of the first check that fails, as packable.h counts them. Synchronizes.
struct PackCheckProblem {
  QuantizedView weight;
  InputFormat input_format;
};

struct PackProblem {
  QuantizedView weight;
  MutablePackedView out;
};

struct UnpackProblem {
  PackedView weight;
  MutableQuantizedView out;
};

namespace cpu {
std::optional<int64_t> run(const Target& target, const PackCheckProblem& problem);
void run(const Target& target, const PackProblem& problem);
void run(const Target& target, const UnpackProblem& problem);
}  // namespace cpu

namespace gpu {
std::optional<int64_t> run(const Target& target, const PackCheckProblem& problem);
void run(const Target& target, const PackProblem& problem);
void run(const Target& target, const UnpackProblem& problem);
}  // namespace gpu

}  // namespace blockscale
