#include "cuda/runtime/scratch.h"

#include "core/scratch.h"

namespace blockscale::gpu {

void run(const Target& target, const ScratchProblem& problem) {
  const Stream stream(target.context);
  problem.use(Scratch(target.context, stream, problem.bytes).as<void>());
}

}  // namespace blockscale::gpu
