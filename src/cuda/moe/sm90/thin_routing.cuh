// From the logits, or from given ids, to a block's list of tiles. Every block of both kernels does
// this for itself, and all get the same list. The choice and the weights have route()'s bits.
#pragma once

#include "core/moe/routing.h"
#include "cuda/device/chunks.cuh"
#include "cuda/device/elementwise.cuh"
#include "cuda/moe/sm90/thin_block.cuh"

namespace blockscale::gpu::sm90::thin_experts {

__device__ __forceinline__ void prefetch_bias(const Params& params) {
  if (params.router.bias.data != nullptr)
    prefetch_chunk<false>(params.router.bias, 0, threadIdx.x * 8);
}

// A thread takes an expert. Its logits pass through `ranks`, so that all are in flight at once.
__device__ __forceinline__ void rank_experts(const Params& params, uint32_t* ranks) {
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
    for (int token = 0; token < params.tokens; ++token) {
      uint32_t& place = ranks[token * experts + e];
      place = rank_of(score_of(router.score, bits_float(place), 0) + bias);
    }
  }
}

// Lane l gets the id of slot l.
template <int kLaneExperts>
__device__ __forceinline__ int choose(const uint32_t* ranks, int experts, int top_k) {
  uint32_t mine[kLaneExperts];
  BS_UNROLL
  for (int i = 0; i < kLaneExperts; ++i) {
    const int e = i * kWarpThreads + lane_index();
    mine[i] = e < experts ? ranks[e] : kUnranked;
  }
  int id = -1;
#pragma unroll 1
  for (int slot = 0; slot < top_k; ++slot) {
    uint32_t best = kUnranked;
    BS_UNROLL
    for (const uint32_t rank : mine) best = larger(best, rank);
    int first = 0;
    BS_UNROLL
    for (int i = kLaneExperts - 1; i >= 0; --i) first = mine[i] == best ? i : first;
    const bool is_best = best == __reduce_max_sync(~0U, best);
    const int place =
        __reduce_min_sync(~0U, is_best ? first * kWarpThreads + lane_index() : experts);
    BS_UNROLL
    for (int i = 0; i < kLaneExperts; ++i)
      mine[i] = place - lane_index() == i * kWarpThreads ? kUnranked : mine[i];
    id = slot == lane_index() ? place : id;
  }
  return id;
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
  const int expert = token < params.tokens ? header.choices[token].experts[slot] : -1;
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
    rank_experts(params, ranks);
    block.meet_consumers();
  }
#pragma unroll 1
  for (int token = block.warp; token < params.tokens; token += kConsumerWarps) {
    int64_t id = -1;
    if (chooses) {
      const uint32_t* own = ranks + token * ranked;
      id = ranked <= 8 * kWarpThreads
               ? choose<8>(own, ranked, params.top_k)
               : choose<plan::ThinMoePlan::kMaxRanked / kWarpThreads>(own, ranked, params.top_k);
    } else if (lane_index() < params.top_k) {
      id = load_id(params.ids, token, lane_index());
    }
    const float weight = kWeighs ? params.routing.scale * weigh(params, token, id) : 0;
    if (lane_index() < kMaxSlots) {
      block.header.choices[token].experts[lane_index()] =
          static_cast<std::int16_t>(local_expert(params.routing, params.experts, id));
      if (kWeighs) block.header.weights[token][lane_index()] = weight;
    }
    __syncwarp();
  }
  block.meet_consumers();
  if (block.warpgroup == 0) list_tiles(params, block);
  block.wait_for_tiles();
}

}  // namespace blockscale::gpu::sm90::thin_experts
