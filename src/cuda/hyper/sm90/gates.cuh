// The warp that turns the logits of its block's tokens into post and comb.
#pragma once

#include "cuda/device/elementwise.cuh"
#include "cuda/hyper/sm90/block.cuh"

namespace blockscale::gpu::sm90 {

// By the two low bits. An index would move the values to local memory.
__device__ __forceinline__ float pick(const float (&values)[kStreams], int bits) {
  const float low = (bits & 1) != 0 ? +values[1] : +values[0];
  const float high = (bits & 1) != 0 ? +values[3] : +values[2];
  return (bits & 2) != 0 ? high : low;
}

// `logit` is that of gate_of_lane().
__device__ __forceinline__ void store_gates_together(const hyper::CollapseProblem& problem,
                                                     int64_t token, float logit) {
  using hyper::kCombValues;
  const hyper::Mixer& mixer = problem.mixer;
  const float power =
      expf(logit - over_quarters(logit, [](float a, float b) { return fmaxf(a, b); }));
  const float total = over_quarters(power, [](float a, float b) { return a + b; });
  const float own = power * hyper::quick_reciprocal(total) + mixer.eps;
  float start[kCombValues];
  BS_UNROLL
  for (int i = 0; i < kCombValues; ++i) start[i] = __shfl_sync(~0U, own, kStreams + i);
  const int place = lane_index() - kStreams;
  store_if(place < 0, problem.gates.post + token * kStreams + lane_index(),
           hyper::post_weight(logit));
  const hyper::Balance balance(start, mixer.iterations, mixer.eps);
  store_if(place >= 0 && place < kCombValues, problem.gates.comb + token * kCombValues + place,
           own * pick(balance.rows, place >> 2) * pick(balance.columns, place));
}

template <class Block>
__device__ __forceinline__ void work_out_gates(const HyperParams& params, Block& block) {
  cuda::ptx::barrier_cluster_wait();
  begin_kernel();
  if (!params.problem.has_gates()) return;
  RingPosition<2> position;
#pragma unroll 1
  for (int turn = 0; tokens_of(params, turn) > 0; ++turn) {
#pragma unroll 1
    for (int token = params.plan.first_owned(blockIdx.x, turn); token < tokens_of(params, turn);
         token += params.plan.ranks) {
      block.logit_ring.wait_until_full(position);
      __syncwarp();
      store_gates_together(params.problem, first_token_of(turn) + token,
                           block.logits[position.slot][gate_of_lane()]);
      block.logit_ring.mark_empty(position);
      position.advance();
    }
  }
}

}  // namespace blockscale::gpu::sm90
