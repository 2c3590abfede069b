// Picks the indexer's kernel.
#include "cuda/backend.h"
#include "cuda/runtime/scratch.h"
#include "cuda/sm80/logits.h"
#include "cuda/sm90/logits.h"

namespace blockscale::gpu {

void logits(const Context& context, const Options& options, const indexer::LogitsProblem& problem) {
  const Stream stream(context);
  if (uses_hopper_kernels(stream, options) && sm90::takes(problem)) {
    sm90::logits(stream, options, problem);
  } else {
    sm80::logits(stream, problem);
  }
}

void with_scratch(const Context& context, int64_t bytes, const std::function<void(void*)>& run) {
  const Stream stream(context);
  run(Scratch(context, stream, bytes).as<void>());
}

}  // namespace blockscale::gpu
