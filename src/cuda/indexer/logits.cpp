// Picks the indexer's kernel.
#include "cuda/indexer/sm80/logits.h"
#include "cuda/indexer/sm90/logits.h"

namespace blockscale::gpu {

void run(const Target& target, const indexer::LogitsProblem& problem) {
  const Stream stream(target.context);
  if (uses_hopper_kernels(stream, target.options) && sm90::takes(problem)) {
    sm90::logits(stream, target.options, problem);
  } else {
    sm80::logits(stream, problem);
  }
}

void run(const Target& target, const indexer::RaggedLogitsProblem& problem) {
  const Stream stream(target.context);
  if (uses_hopper_kernels(stream, target.options) && sm90::takes(problem)) {
    sm90::logits(stream, target.options, problem);
  } else {
    sm80::logits(stream, problem);
  }
}

}  // namespace blockscale::gpu
