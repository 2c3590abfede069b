// The rules of routing, stated once for the CPU and the GPU.
#pragma once

#include <cmath>

#include "blockscale/moe.h"
#include "core/access.h"
#include "core/ranks.h"
#include "core/target.h"

namespace blockscale {

// Which of this device's experts an id names, or -1.
BS_INLINE int local_expert(const Routing& routing, int experts, int64_t id) {
  if (id < 0) return -1;
  int64_t local = id - routing.first_expert;
  if (routing.expert_map != nullptr) local = id < routing.map_size ? routing.expert_map[id] : -1;
  return local >= 0 && local < experts ? static_cast<int>(local) : -1;
}

// A softmax's score is still to be divided by the row's sum. Only it needs the `largest` logit.
BS_INLINE float score_of(Score score, float logit, float largest) {
  if (score == Score::kSoftmax) return expf(logit - largest);
  if (score == Score::kSigmoid) return 1 / (1 + expf(-logit));
  return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
}

// A group of one expert ranks as that expert under either score.
BS_INLINE uint32_t group_rank(GroupScore score, const uint32_t* ranks, int size) {
  uint32_t best = kUnranked;
  uint32_t second = kUnranked;
  for (int i = 0; i < size; ++i) {
    second = larger(second, smaller(best, ranks[i]));
    best = larger(best, ranks[i]);
  }
  return size == 1 || score == GroupScore::kMax ? best : rank_of(value_of(best) + value_of(second));
}

// `sum` is that of the token's chosen scores.
BS_INLINE float routing_weight(const RouteArguments& arguments, float score, float sum) {
  return (arguments.normalize && sum != 0 ? score / sum : score) * arguments.scale;
}

BS_INLINE std::int32_t saturated_id(int64_t id) {
  return static_cast<std::int32_t>(larger<int64_t>(smaller<int64_t>(id, INT32_MAX), INT32_MIN));
}

namespace cpu {
void run(const Target& target, const RouteArguments& arguments);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const RouteArguments& arguments);
}  // namespace gpu

}  // namespace blockscale
