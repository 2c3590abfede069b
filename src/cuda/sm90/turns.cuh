// Makes warpgroups start their products in a fixed rotation. Left alone, they tend to finish
// together, and the tensor cores idle while all work on their results.
#pragma once

#include "cuda/ptx/sm90.cuh"

namespace blockscale::gpu::sm90 {

// Each warpgroup makes one, and all take equally many turns. With kWarpgroups = 1 it does nothing.
template <int kWarpgroups, int kFirstBarrier = 1>
class Turns {
 public:
  __device__ explicit Turns(int warpgroup)
      : mine_(kFirstBarrier + warpgroup),
        next_(kFirstBarrier + (warpgroup == kWarpgroups - 1 ? 0 : warpgroup + 1)) {
    if (next_ == kFirstBarrier) pass();
  }

  __device__ void take() const {
    if constexpr (kWarpgroups > 1) named_barrier(mine_, kThreads);
  }
  __device__ void pass() const {
    if constexpr (kWarpgroups > 1) arrive_on_named_barrier(next_, kThreads);
  }

  // Leaves no arrival pending.
  __device__ void end() const {
    if (mine_ == kFirstBarrier) take();
  }

 private:
  static constexpr int kThreads = 256;  // of the warpgroup that passes and the one that takes

  int mine_;
  int next_;
};

}  // namespace blockscale::gpu::sm90
