// Picks the kernel of sparse attention.
#include "cuda/attention/sm80/sparse.h"

#include "cuda/attention/sm90/sparse.h"

namespace blockscale::gpu {

void run(const Target& target, const attention::SparseProblem& problem) {
  const Stream stream(target.context);
  if (uses_hopper_kernels(stream, target.options) && sm90::takes(problem)) {
    sm90::attend(stream, target.options, problem);
  } else {
    sm80::attend(target, stream, problem);
  }
}

}  // namespace blockscale::gpu
