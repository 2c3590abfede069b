#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "core/moe/routing.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

// Returns the best one's place, and leaves it unranked.
int take_best(std::span<uint32_t> ranks) {
  const auto best = std::ranges::max_element(ranks);
  *best = kUnranked;
  return static_cast<int>(best - ranks.begin());
}

void find_scores(const RouteArguments& arguments, int64_t token, std::span<float> scores) {
  float largest = -INFINITY;
  for (int e = 0; e < std::ssize(scores); ++e) {
    scores[e] = load(arguments.logits, token, e);
    largest = std::fmax(largest, scores[e]);
  }
  for (float& score : scores) score = score_of(arguments.score, score, largest);
  if (arguments.score != Score::kSoftmax) return;
  const auto sum = static_cast<float>(std::accumulate(scores.begin(), scores.end(), 0.0));
  for (float& score : scores) score /= sum;
}

// `memory` has room for a rank for each expert and each group.
void choose(const RouteArguments& arguments, std::span<const float> scores,
            std::span<uint32_t> memory, std::span<std::int32_t> ids) {
  const std::span ranks = memory.first(scores.size());
  for (int e = 0; e < std::ssize(ranks); ++e)
    ranks[e] =
        rank_of(scores[e] + (arguments.bias.data == nullptr ? 0 : load(arguments.bias, 0, e)));
  if (arguments.kept_groups < arguments.groups) {
    const std::span groups = memory.subspan(scores.size());
    const int64_t size = std::ssize(ranks) / arguments.groups;
    for (int g = 0; g < arguments.groups; ++g)
      groups[g] = group_rank(arguments.group_score, &ranks[g * size], static_cast<int>(size));
    for (int i = 0; i < arguments.kept_groups; ++i) take_best(groups);
    for (int g = 0; g < arguments.groups; ++g) {
      if (groups[g] != kUnranked) std::fill_n(&ranks[g * size], size, kUnranked);
    }
  }
  for (std::int32_t& id : ids) id = take_best(ranks);
}

}  // namespace

void run(const Target& target, const RouteArguments& arguments) {
  const int64_t experts = arguments.logits.columns;
  const int64_t top_k = arguments.top_k;
  const int64_t rank_count = experts + arguments.groups;
  std::vector<uint32_t> ranks(thread_count(target.context) * rank_count);
  for_each_row(target.context, arguments.logits.rows, experts, [&](int64_t token, float* buffer) {
    const std::span scores(buffer, experts);
    const std::span ids(arguments.ids + token * top_k, top_k);
    find_scores(arguments, token, scores);
    if (arguments.given_ids.data == nullptr) {
      choose(arguments, scores, std::span(ranks).subspan(thread_index() * rank_count, rank_count),
             ids);
    } else {
      for (int slot = 0; slot < top_k; ++slot)
        ids[slot] = saturated_id(load_id(arguments.given_ids, token, slot));
    }
    const auto exists = [&](int id) { return id >= 0 && id < experts; };
    float sum = 0;
    for (const int id : ids) sum += exists(id) ? scores[id] : 0;
    std::ranges::transform(ids, arguments.weights + token * top_k, [&](int id) {
      return exists(id) ? routing_weight(arguments, scores[id], sum) : 0;
    });
  });
}

}  // namespace blockscale::cpu
