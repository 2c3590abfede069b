// post alone. A thread takes eight columns of all streams, so it may write where it has read.
#include "core/hyper/problems.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/hyper/columns.cuh"

namespace blockscale::gpu {
namespace {

__global__ void __launch_bounds__(kFlatThreads)
    hyper_post_kernel(const hyper::PostProblem problem, const Items runs) {
  begin_kernel();
  for_each_item(runs, [&](int64_t token, int64_t position) {
    const int column = static_cast<int>(position) * kRun;
    StreamRuns old;
    old.load(problem.streams, token, column);
    const Run y = load_run(problem.update.y, token, column);
    old.mixed(hyper::load_gates(problem.update.gates, token), y)
        .store(problem.update.out, token, column);
  });
}

}  // namespace

void run(const Target& target, const hyper::PostProblem& problem) {
  const Items runs(problem.streams.rows, problem.update.y.columns / kRun);
  launch(Stream(target.context), hyper_post_kernel, runs.grid(), problem, runs);
}

}  // namespace blockscale::gpu
