// Temporary memory that several problems of one call share.
#pragma once

#include <functional>

#include "core/base.h"
#include "core/target.h"

namespace blockscale {

// The memory lasts for the problems that `use` runs.
struct ScratchProblem {
  int64_t bytes;
  std::function<void(void* memory)> use;
};

namespace cpu {
void run(const Target& target, const ScratchProblem& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const ScratchProblem& problem);
}  // namespace gpu

}  // namespace blockscale
