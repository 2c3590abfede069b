#include "core/scratch.h"

#include <memory>

namespace blockscale::cpu {

void run(const Target& /*target*/, const ScratchProblem& problem) {
  problem.use(std::make_unique_for_overwrite<uint8_t[]>(problem.bytes).get());
}

}  // namespace blockscale::cpu
