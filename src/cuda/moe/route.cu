// The router. A block takes a token, and keeps its scores and ranks in shared memory. All its warps
// compute scores; the first one does the rest, so no sum depends on their number.
//
// Many tokens of a plain kind take a warp each instead, which keeps all in registers.
#include "core/moe/routing.h"
#include "core/stacks.h"
#include "cuda/device/elementwise.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kLanes = 32;
constexpr int kFewTokens = 1024;  // whose latency matters more than their instructions

// Returns the best one's place, and leaves it unranked. Lane l reads only places l, l + 32, ...
__device__ __forceinline__ int take_best(uint32_t* ranks, int count) {
  uint32_t best = kUnranked;
  int place = count;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += kLanes) {
    if (ranks[i] > best) best = ranks[i], place = i;
  }
  place = __reduce_min_sync(~0U, best == __reduce_max_sync(~0U, best) ? place : count);
  if (place % kLanes == threadIdx.x) ranks[place] = kUnranked;
  return place;
}

// A softmax keeps its logits for now.
__device__ __forceinline__ void read_scores(const RouteArguments& arguments, int64_t token,
                                            int experts, float* scores, float* biases) {
  const MatrixView& bias = arguments.bias;
#pragma unroll 4
  for (int e = threadIdx.x; e < experts; e += blockDim.x) {
    const uint32_t logit_bits = load_bits(arguments.logits, token, e);
    const uint32_t bias_bits = bias.data == nullptr ? 0 : load_bits(bias, 0, e);
    const float logit = element_to_float(arguments.logits.dtype, logit_bits);
    scores[e] = arguments.score == Score::kSoftmax ? logit : score_of(arguments.score, logit, 0);
    biases[e] = element_to_float(bias.dtype, bias_bits);
  }
}

__device__ __forceinline__ void apply_softmax(int experts, float* scores) {
  float largest = -INFINITY;
  for (int e = threadIdx.x; e < experts; e += kLanes) largest = fmaxf(largest, scores[e]);
  largest = value_of(__reduce_max_sync(~0U, rank_of(largest)));
  float sum = 0;
#pragma unroll 4
  for (int e = threadIdx.x; e < experts; e += kLanes) {
    scores[e] = score_of(Score::kSoftmax, scores[e], largest);
    sum += scores[e];
  }
  sum = warp_sum(sum);
  for (int e = threadIdx.x; e < experts; e += kLanes) scores[e] /= sum;
}

// The groups' ranks follow the experts'.
__device__ __forceinline__ void drop_groups(const RouteArguments& arguments, int experts,
                                            uint32_t* ranks) {
  const auto count = static_cast<int>(arguments.groups);
  const int size = experts / count;
  uint32_t* groups = ranks + experts;
  __syncwarp();
  for (int g = threadIdx.x; g < count; g += kLanes)
    groups[g] = group_rank(arguments.group_score, ranks + g * size, size);
  for (int i = 0; i < arguments.kept_groups; ++i) take_best(groups, count);
  __syncwarp();
  for (int e = threadIdx.x; e < experts; e += kLanes) {
    if (groups[e / size] != kUnranked) ranks[e] = kUnranked;
  }
}

// Lane l gets ids l, l + 32, ... `ranks` holds the biases.
__device__ __forceinline__ void choose(const RouteArguments& arguments, int experts,
                                       const float* scores, uint32_t* ranks, int* ids) {
#pragma unroll 4
  for (int e = threadIdx.x; e < experts; e += kLanes)
    ranks[e] = rank_of(scores[e] + reinterpret_cast<float*>(ranks)[e]);
  if (arguments.kept_groups < arguments.groups) drop_groups(arguments, experts, ranks);
  for (int slot = 0; slot < arguments.top_k; ++slot) {
    const int id = take_best(ranks, experts);
    if (slot % kLanes == threadIdx.x) ids[slot] = id;
  }
}

__global__ void __launch_bounds__(kFlatThreads) route_kernel(const RouteArguments arguments) {
  extern __shared__ float scores[];
  const auto experts = static_cast<int>(arguments.logits.columns);
  const auto top_k = static_cast<int>(arguments.top_k);
  const int64_t token = blockIdx.x;
  auto* ids = reinterpret_cast<int*>(scores + experts);
  auto* ranks = reinterpret_cast<uint32_t*>(ids + top_k);
  const bool is_given = arguments.given_ids.data != nullptr;
  for (int e = threadIdx.x * 8; e < experts; e += blockDim.x * 8) {
    prefetch_to_l2(matrix_at(arguments.logits, {token * arguments.logits.row_stride + e}, 1).data);
    if (arguments.bias.data != nullptr) prefetch_to_l2(matrix_at(arguments.bias, {e}, 1).data);
  }
  begin_kernel();
  for (int slot = threadIdx.x; is_given && slot < top_k; slot += blockDim.x)
    ids[slot] = saturated_id(load_id(arguments.given_ids, token, slot));
  read_scores(arguments, token, experts, scores, reinterpret_cast<float*>(ranks));
  __syncthreads();
  if (threadIdx.x >= kLanes) return;
  if (arguments.score == Score::kSoftmax) apply_softmax(experts, scores);
  if (!is_given) choose(arguments, experts, scores, ranks, ids);
  __syncwarp();
  const auto exists = [&](int id) { return id >= 0 && id < experts; };
  float sum = 0;
  for (int slot = threadIdx.x; slot < top_k; slot += kLanes)
    sum += exists(ids[slot]) ? scores[ids[slot]] : 0;
  sum = warp_sum(sum);
  for (int slot = threadIdx.x; slot < top_k; slot += kLanes) {
    const int id = ids[slot];
    arguments.ids[token * top_k + slot] = id;
    arguments.weights[token * top_k + slot] =
        exists(id) ? routing_weight(arguments, scores[id], sum) : 0;
  }
}

constexpr int kLaneExperts = 12;

bool suits_warps(const RouteArguments& arguments) {
  return arguments.logits.rows > kFewTokens && arguments.logits.dtype == DType::kFloat32 &&
         arguments.logits.columns <= kLanes * kLaneExperts && arguments.top_k <= kLanes &&
         arguments.score != Score::kSoftmax && arguments.kept_groups == arguments.groups &&
         arguments.given_ids.data == nullptr;
}

// Lane l has experts l, l + 32, ..., and then slot l. The results have route_kernel's bits.
__global__ void __launch_bounds__(kFlatThreads)
    route_by_warps_kernel(const RouteArguments arguments) {
  const auto experts = static_cast<int>(arguments.logits.columns);
  const int lane = threadIdx.x % kLanes;
  const auto token = static_cast<int64_t>(first_item() / kLanes);
  begin_kernel();
  if (token >= arguments.logits.rows) return;
  const float* row =
      static_cast<const float*>(arguments.logits.data) + token * arguments.logits.row_stride;
  const MatrixView& bias = arguments.bias;
  float logits[kLaneExperts];
  uint32_t ranks[kLaneExperts];
  BS_UNROLL
  for (int i = 0; i < kLaneExperts; ++i) {
    const int e = smaller(i * kLanes + lane, experts - 1);
    logits[i] = row[e];
    ranks[i] = bias.data == nullptr ? 0 : load_bits(bias, 0, e);
  }
  BS_UNROLL
  for (int i = 0; i < kLaneExperts; ++i) {
    ranks[i] = i * kLanes + lane < experts ? rank_of(score_of(arguments.score, logits[i], 0) +
                                                     element_to_float(bias.dtype, ranks[i]))
                                           : kUnranked;
  }
  int id = 0;
  for (int slot = 0; slot < arguments.top_k; ++slot) {
    uint32_t best = kUnranked;
    int first = 0;
    BS_UNROLL
    for (int i = 0; i < kLaneExperts; ++i) {
      if (ranks[i] > best) best = ranks[i], first = i * kLanes;
    }
    const int place =
        __reduce_min_sync(~0U, best == __reduce_max_sync(~0U, best) ? first + lane : experts);
    BS_UNROLL
    for (int i = 0; i < kLaneExperts; ++i)
      ranks[i] = place - lane == i * kLanes ? kUnranked : ranks[i];
    if (slot == lane) id = place;
  }
  const bool has_slot = lane < arguments.top_k;
  const float score = has_slot ? score_of(arguments.score, row[id], 0) : 0;
  const float sum = warp_sum(score);
  if (!has_slot) return;
  arguments.ids[token * arguments.top_k + lane] = id;
  arguments.weights[token * arguments.top_k + lane] = routing_weight(arguments, score, sum);
}

}  // namespace

void run(const Target& target, const RouteArguments& arguments) {
  if (suits_warps(arguments)) {
    launch(Stream(target.context), route_by_warps_kernel,
           {dim3(ceil_div(arguments.logits.rows, kFlatThreads / kLanes)), kFlatThreads}, arguments);
    return;
  }
  const int64_t groups = arguments.kept_groups < arguments.groups ? arguments.groups : 0;
  const auto words =
      static_cast<std::size_t>(2 * arguments.logits.columns + groups + arguments.top_k);
  const int threads = arguments.logits.rows <= kFewTokens ? kFlatThreads : 2 * kLanes;
  launch(Stream(target.context), route_kernel,
         {dim3(static_cast<unsigned>(arguments.logits.rows)), threads, words * 4}, arguments);
}

}  // namespace blockscale::gpu
