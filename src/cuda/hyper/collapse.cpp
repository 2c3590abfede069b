// Picks the hyper-connections' kernel.
#include "cuda/hyper/sm80/collapse.h"

#include "cuda/hyper/sm90/collapse.h"

namespace blockscale::gpu {

void run(const Target& target, const hyper::CollapseProblem& problem) {
  const Stream stream(target.context);
  if (uses_hopper_kernels(stream, target.options) && sm90::takes(stream, problem)) {
    sm90::collapse(stream, target, problem);
  } else {
    sm80::collapse(target, stream, problem);
  }
}

}  // namespace blockscale::gpu
