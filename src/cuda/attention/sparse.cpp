// Picks the kernel of sparse attention.
#include "cuda/attention/sm80/sparse.h"

namespace blockscale::gpu {

void run(const Target& target, const attention::SparseProblem& problem) {
  const Stream stream(target.context);
  sm80::attend(stream, problem);
}

}  // namespace blockscale::gpu
