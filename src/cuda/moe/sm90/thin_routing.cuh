// From the logits, or from given ids, to a block's list of tiles. Every block of both kernels does
// this for itself, and all get the same list. The choice and the weights have route()'s bits.
//
// Exact scores are long chains with branches, one for each token. So the choice is made on
// estimates, and made again on exact scores if two places are too close to call.
#pragma once

#include "core/moe/routing.h"
#include "cuda/device/chunks.cuh"
#include "cuda/device/elementwise.cuh"
#include "cuda/moe/sm90/thin_block.cuh"

namespace blockscale::gpu::sm90::thin_experts {

inline constexpr float kEstimateError = 1e-5F;

__device__ __forceinline__ void prefetch_bias(const Params& params) {
  if (params.router.bias.data != nullptr)
    prefetch_chunk<false>(params.router.bias, 0, threadIdx.x * 8);
}

// One instruction each. Being volatile, they get no branch around them.
__device__ __forceinline__ float quick_exp2(float x) {
  asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float quick_log2(float x) {
  asm volatile("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float quick_rsqrt(float x) {
  asm volatile("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within kEstimateError of score_of(), or else infinite.
__device__ __forceinline__ float estimate_score(Score score, float logit) {
  const float power = quick_exp2(smaller(logit, 20.0F) * 1.44269504F);
  const float logarithm = quick_log2(1 + power) * 0.69314718F;
  const float series = power * fmaf(power, -0.5F, 1);
  const float softplus = power < 0x1p-7F ? series : fmaxf(logit, logarithm);
  const bool is_sigmoid = score == Score::kSigmoid;
  const float inverse_root = quick_rsqrt(is_sigmoid ? 1 + power : softplus + 1e-20F);
  const float estimate = (is_sigmoid ? power * inverse_root : softplus) * inverse_root;
  return logit < 100 ? estimate : INFINITY;
}

// Whether exact scores would be in the same order. Adding the bias rounds too.
__device__ __forceinline__ bool is_clear(uint32_t higher, uint32_t lower) {
  const float value = value_of(higher);
  return value - value_of(lower) > fmaf(fabsf(value), 1e-6F, 2 * kEstimateError);
}

// A thread takes an expert. Its logits pass through `ranks`, so that all are in flight at once.
__device__ __forceinline__ void estimate_ranks(const Params& params, uint32_t* ranks) {
  constexpr int kAtOnce = 4;
  const RouteArguments& router = params.router;
  const auto experts = static_cast<int>(router.logits.columns);
#pragma unroll 1
  for (int e = threadIdx.x; e < experts; e += kConsumers) {
    const float* logit = static_cast<const float*>(router.logits.data) + e;
#pragma unroll 1
    for (int token = 0; token < params.tokens; ++token, logit += router.logits.row_stride)
      copy_word(&ranks[token * experts + e], logit);
    commit_copies();
    const float bias = router.bias.data == nullptr ? 0 : load(router.bias, 0, e);
    wait_for_copies<0>();
#pragma unroll 1
    for (int first = 0; first < params.tokens; first += kAtOnce) {
      uint32_t* places = ranks + first * experts + e;
      uint32_t bits[kAtOnce];
      BS_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        bits[i] = first + i < params.tokens ? places[i * experts] : 0;
      BS_UNROLL
      for (uint32_t& word : bits)
        word = rank_of(estimate_score(router.score, bits_float(word)) + bias);
      BS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < params.tokens) places[i * experts] = bits[i];
      }
    }
  }
}

// A warp takes the token. Each lane writes the ranks that it reads in choose().
__device__ __forceinline__ void rank_exactly(const RouteArguments& router, int token,
                                             uint32_t* ranks) {
  const float* logits =
      static_cast<const float*>(router.logits.data) + token * router.logits.row_stride;
#pragma unroll 1
  for (int e = lane_index(); e < router.logits.columns; e += kWarpThreads) {
    const float bias = router.bias.data == nullptr ? 0 : load(router.bias, 0, e);
    ranks[e] = rank_of(score_of(router.score, logits[e], 0) + bias);
  }
  __syncwarp();
}

struct Chosen {
  int id;         // of the lane's slot
  bool is_clear;  // of each slot against the next, and of the last against all others
};

template <int kLaneExperts>
__device__ __forceinline__ Chosen choose(const uint32_t* ranks, int experts, int top_k) {
  uint32_t mine[kLaneExperts];
  BS_UNROLL
  for (int i = 0; i < kLaneExperts; ++i) {
    const int e = i * kWarpThreads + lane_index();
    mine[i] = e < experts ? ranks[e] : kUnranked;
  }
  int id = -1;
  uint32_t own = kUnranked;
#pragma unroll 1
  for (int slot = 0;; ++slot) {
    uint32_t best = kUnranked;
    BS_UNROLL
    for (const uint32_t rank : mine) best = larger(best, rank);
    const uint32_t winner = __reduce_max_sync(~0U, best);
    own = slot == lane_index() ? winner : own;
    int first = 0;
    BS_UNROLL
    for (int i = kLaneExperts - 1; i >= 0; --i) first = mine[i] == best ? i : first;
    if (slot == top_k) break;
    const int place =
        __reduce_min_sync(~0U, best == winner ? first * kWarpThreads + lane_index() : experts);
    BS_UNROLL
    for (int i = 0; i < kLaneExperts; ++i)
      mine[i] = place - lane_index() == i * kWarpThreads ? kUnranked : mine[i];
    id = slot == lane_index() ? place : id;
  }
  const bool leads = is_clear(own, __shfl_down_sync(~0U, own, 1));
  return {id, __all_sync(~0U, leads || lane_index() >= top_k) != 0};
}

// Lane l gets the id of slot l. `ranks` has the token's estimates.
__device__ __forceinline__ int choose_exactly(const Params& params, int token, uint32_t* ranks) {
  constexpr int kMost = plan::ThinMoePlan::kMaxRanked / kWarpThreads;
  const auto experts = static_cast<int>(params.router.logits.columns);
#pragma unroll 1
  for (bool is_exact = false;; is_exact = true) {
    const Chosen chosen = experts <= 8 * kWarpThreads ? choose<8>(ranks, experts, params.top_k)
                                                      : choose<kMost>(ranks, experts, params.top_k);
    if (chosen.is_clear || is_exact) return chosen.id;
    rank_exactly(params.router, token, ranks);
  }
}

// Of the lane's slot. The first block also writes the router's results.
__device__ __forceinline__ float weigh(const Params& params, int token, int64_t id) {
  const RouteArguments& router = params.router;
  const bool has_slot = lane_index() < params.top_k;
  if (router.logits.data == nullptr)
    return has_slot ? load(params.routing.weights, token, lane_index()) : 0;
  const bool exists = id >= 0 && id < router.logits.columns;
  const float* logits =
      static_cast<const float*>(router.logits.data) + token * router.logits.row_stride;
  const float score = exists ? score_of(router.score, logits[id], 0) : 0;
  const float sum = warp_sum(score);
  const float weight = exists ? routing_weight(router, score, sum) : 0;
  if (blockIdx.x == 0 && has_slot) {
    router.ids[token * params.top_k + lane_index()] = saturated_id(id);
    router.weights[token * params.top_k + lane_index()] = weight;
  }
  return weight;
}

// The first warpgroup's threads take a pair of a token and a slot each.
__device__ __forceinline__ void list_tiles(const Params& params, const Block& block) {
  Header& header = block.header;
  const int token = threadIdx.x / kMaxSlots;
  const int slot = threadIdx.x % kMaxSlots;
  const int expert = token < params.tokens ? header.choices[token].expert(slot) : -1;
  const Tile tile = thin_moe::find_tile(header.choices, params.tokens, expert);
  const bool leads = expert >= 0 && tile.is_led_by(token, slot);
  const uint32_t leaders = __ballot_sync(~0U, leads);
  const uint32_t owners = __ballot_sync(~0U, expert >= 0 && tile.slot(token) == slot);
  if (lane_index() == 0) header.warp_counts[block.warp] = {__popc(leaders), __popc(owners)};
  header.rows[token][slot] =
      static_cast<std::int8_t>(expert >= 0 ? tile.row(token, params.top_k) : -1);
  block.meet_warpgroup();
  int place = __popc(leaders & ((1U << lane_index()) - 1));
  int2 totals = {0, 0};
  BS_UNROLL
  for (int warp = 0; warp < 4; ++warp) {
    const int2 counts = header.warp_counts[warp];
    place += warp < block.warp ? counts.x : 0;
    totals = {totals.x + counts.x, totals.y + counts.y};
  }
  if (leads) header.tiles[place] = tile;
  if (threadIdx.x == 0) header.tile_count = totals.x, header.row_count = totals.y;
  cuda::ptx::mbarrier_arrive(&header.has_tiles);
}

// All consumers call this. Afterwards, `ranks` is free again.
template <bool kWeighs>
__device__ __forceinline__ void find_tiles(const Params& params, const Block& block,
                                           uint32_t* ranks) {
  const auto ranked = static_cast<int>(params.router.logits.columns);
  const bool chooses = params.ids.data == nullptr;
  if (chooses) {
    estimate_ranks(params, ranks);
    block.meet_consumers();
  }
#pragma unroll 1
  for (int token = block.warp; token < params.tokens; token += kConsumerWarps) {
    int64_t id = -1;
    if (chooses) {
      id = choose_exactly(params, token, ranks + token * ranked);
    } else if (lane_index() < params.top_k) {
      id = load_id(params.ids, token, lane_index());
    }
    const float weight = kWeighs ? params.routing.scale * weigh(params, token, id) : 0;
    if (lane_index() < kMaxSlots) {
      block.header.choices[token].set(lane_index(),
                                      local_expert(params.routing, params.experts, id));
      if (kWeighs) block.header.weights[token][lane_index()] = weight;
    }
    __syncwarp();
  }
  block.meet_consumers();
  if (block.warpgroup == 0) list_tiles(params, block);
  block.wait_for_tiles();
}

}  // namespace blockscale::gpu::sm90::thin_experts
