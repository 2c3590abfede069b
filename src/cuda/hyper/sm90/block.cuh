// The hyper-connection kernel's parameters, a block's shared memory, and its barriers.
#pragma once

#include "core/hyper/problems.h"
#include "cuda/hyper/sm90/product.cuh"

namespace blockscale::gpu::sm90 {

using hyper::kStreams;
using plan::HyperPlan;

inline constexpr int kGateMixes = hyper::kMixes - hyper::kFirstPost;

struct HyperParams {
  hyper::CollapseProblem problem;
  HyperPlan plan;
  float inverse_width;
  bool constant_fn;
};

// The grid is (ranks, clusters), and the clusters take tiles in turn.
__device__ __forceinline__ int first_token_of(int turn) {
  return (turn * static_cast<int>(gridDim.y) + static_cast<int>(blockIdx.y)) * kTileTokens;
}

__device__ __forceinline__ int tokens_of(const HyperParams& params, int turn) {
  return smaller(static_cast<int>(params.problem.tokens()) - first_token_of(turn), kTileTokens);
}

// A lane has one of a token's logits: the first four those of post, and the next 16 those of comb.
__device__ __forceinline__ int gate_of_lane() { return smaller(lane_index(), kGateMixes - 1); }

// What every block needs of each other one. Its last two arrays are TileSums' too.
struct alignas(16) SharedSums {
  float pre[kTileTokens][kStreams];
  float squares[kTileTokens];
  float x_squares[kTileTokens];
};

struct Inbox {
  SharedSums of[HyperPlan::kMaxRanks];
  float gates[HyperPlan::kMaxRanks][kGateMixes];  // by HyperPlan::slot()
};

template <int kWarps>
struct HyperBlock {
  static constexpr int kColumns = kWarps * HyperPlan::kWarpColumns;
  static constexpr int kThreads = (kWarps + 2) * kWarpThreads;

  // The warps with columns arrive on this barrier, and the courier waits.
  static constexpr int kHasParts = 1;
  static constexpr int kTurnThreads = (kWarps + 1) * kWarpThreads;

  WarpFn fn[kWarps];
  TileSums parts[kWarps];
  Inbox inboxes[2];
  alignas(16) float norm_weight[kColumns];
  alignas(16) float pre[kTileTokens][kStreams];
  float x_factors[kTileTokens];
  uint32_t amax_parts[kWarps][kTileTokens];
  uint32_t amax[kWarps / HyperPlan::kScaleWarps][kTileTokens];
  float logits[2][kGateMixes];
  uint64_t has_mail[2];
  Ring<2> logit_ring;
  Ring<1> total_ring;  // kHasParts tells that it is empty
};

}  // namespace blockscale::gpu::sm90
