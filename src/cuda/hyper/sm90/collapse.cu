// pre, post_pre and head in one launch, and one pass over the streams.
//
// A cluster divides D, so that fn stays in its shared memory, and takes tiles of 8 tokens. Most of
// a block's warps hold columns. One more, the courier, adds up over the cluster, and the last one
// runs Sinkhorn for a share of the tokens.
//
// Memory bounds a large call. A small one waits for fn, and then for Sinkhorn.
#include <atomic>

#include "cuda/hyper/sm90/collapse.h"
#include "cuda/hyper/sm90/collapser.cuh"
#include "cuda/hyper/sm90/courier.cuh"
#include "cuda/hyper/sm90/gates.cuh"

namespace blockscale::gpu::sm90 {
namespace {

// A quarter of an SM has registers for five such warps.
template <int kWarps>
__global__ void __maxnreg__(96) hyper_kernel(const __grid_constant__ HyperParams params) {
  extern __shared__ uint4 memory[];
  auto& block = *reinterpret_cast<HyperBlock<kWarps>*>(memory);
  const int warp = uniform(threadIdx.x / kWarpThreads);
  const Courier<kWarps> courier(params, block);
  if (warp == kWarps) courier.initialize();
  __syncthreads();
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  if (warp < kWarps) {
    Collapser<kWarps>(params, block).run();
  } else if (warp == kWarps) {
    courier.run();
  } else {
    work_out_gates(params, block);
  }
}

// Two of the smallest blocks share an SM.
static_assert(sizeof(HyperBlock<HyperPlan::kMinWarps>) <= (113 << 10));

template <int kWarps>
Kernel kernel_of() {
  return {reinterpret_cast<const void*>(hyper_kernel<kWarps>), HyperBlock<kWarps>::kThreads,
          sizeof(HyperBlock<kWarps>)};
}

Kernel kernel_of(const HyperPlan& plan) {
  return plan.warps == 8 ? kernel_of<8>() : plan.warps == 12 ? kernel_of<12>() : kernel_of<16>();
}

Grid grid_of(const HyperPlan& plan, int64_t clusters) {
  const Kernel kernel = kernel_of(plan);
  return {dim3(plan.ranks, clusters), kernel.threads, kernel.shared_bytes, plan.ranks};
}

int most_clusters(const Stream& stream, int width) {
  // Each is one more than the count, once that is known.
  static std::atomic<int> counts[kMaxDevices][HyperPlan::kMaxWidth / hyper::kColumnStep];
  std::atomic<int>& count = counts[stream.device()][width / hyper::kColumnStep - 1];
  const HyperPlan plan(width);
  if (count == 0) count = 1 + resident_clusters(stream, kernel_of(plan).function, grid_of(plan, 1));
  return count - 1;
}

}  // namespace

bool takes(const Stream& stream, const hyper::CollapseProblem& problem) {
  return problem.width() <= HyperPlan::kMaxWidth && most_clusters(stream, problem.width()) > 0;
}

void collapse(const Stream& stream, const Target& target, const hyper::CollapseProblem& problem) {
  const HyperPlan plan(problem.width());
  const bool constant_fn = target.context.constant_weights;
  int64_t clusters = plan::hyper_clusters(ceil_div(problem.tokens(), kTileTokens),
                                          most_clusters(stream, problem.width()), constant_fn);
  if (target.options.num_sms > 0)
    clusters = smaller<int64_t>(clusters, larger(target.options.num_sms / plan.ranks, 1));
  HyperParams params{problem, plan, 1.0F / static_cast<float>(problem.width()), constant_fn};
  void* arguments[] = {&params};
  launch_untyped(stream, kernel_of(plan).function, grid_of(plan, clusters), arguments);
}

}  // namespace blockscale::gpu::sm90
