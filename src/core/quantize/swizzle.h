// Validated calls that bring scales into scale_tiles.h's layout, and back. Neither is empty.
#pragma once

#include "blockscale/swizzle.h"
#include "core/base.h"
#include "core/target.h"

namespace blockscale {

struct SwizzleProblem {
  ScaleBytes plain;
  const std::int32_t* offsets;
  int64_t experts;  // 1 without `offsets`
  uint8_t* out;
};

struct UnswizzleProblem {
  const uint8_t* swizzled;
  MutableScaleBytes out;
};

namespace cpu {
void run(const Target& target, const SwizzleProblem& problem);
void run(const Target& target, const UnswizzleProblem& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const SwizzleProblem& problem);
void run(const Target& target, const UnswizzleProblem& problem);
}  // namespace gpu

}  // namespace blockscale
