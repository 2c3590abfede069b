#include "plan/linear_plan.h"

#include <algorithm>

namespace blockscale::plan {

std::optional<LinearPlan> make_plan(const LinearShape& shape, const DeviceFacts& device, int tile,
                                    int split) {
  const Tile& size = kTiles.at(tile);
  Schedule schedule{.row_tiles = static_cast<int>(ceil_div(shape.rows, size.rows())),
                    .token_tiles = static_cast<int>(ceil_div(shape.tokens, size.tokens)),
                    .stages = static_cast<int>(ceil_div(shape.columns, size.stage_k)),
                    .split = split,
                    .clusters = device.clusters.at(size.blocks_per_sm - 1).at(split - 1)};
  if (shape.max_blocks > 0) schedule.clusters = std::min(schedule.clusters, shape.max_blocks / split);
  schedule.clusters = std::min(schedule.clusters, schedule.tiles());
  if (schedule.clusters == 0 || split > schedule.stages) return std::nullopt;
  return LinearPlan{tile, schedule, shape.can_stage && split == 1};
}

static double cost(const LinearShape& shape, const DeviceFacts& device, const LinearPlan& plan) {
  const Tile& t = kTiles.at(plan.tile);
  const Schedule& s = plan.schedule;
  const double per_sm = ceil_div(s.tiles(), device.clusters[0][s.split - 1]);
  const double k = ceil_div(s.stages, s.split) * t.stage_k;
  const double rounds = ceil_div(s.tiles(), s.clusters);
  double main = per_sm * k / 16 * t.rows() / 64 * std::max(t.tokens / 2.0 + 4, 26.0) / 1600;
  if (t.groups == 1 && per_sm == 1) main *= 1.4;
  const double memory = shape.rows * shape.columns * 0.56 / 3e6;
  const double tail = plan.staged ? 0.3 + t.rows() * t.tokens / 40000.0 : 1.0 + t.rows() * t.tokens / 16000.0;
  return std::max(main, memory) + 0.1 * main + rounds * tail + 1.5;
}

std::vector<LinearPlan> ranked_plans(const LinearShape& shape, const DeviceFacts& device) {
  std::vector<LinearPlan> plans;
  for (int tile = 0; tile < static_cast<int>(kTiles.size()); ++tile) {
    for (int split = 1; split <= (shape.batch_invariant ? 1 : kMaxSplit); ++split) {
      if (const auto plan = make_plan(shape, device, tile, split)) plans.push_back(*plan);
    }
  }
  std::ranges::stable_sort(plans, {}, [&](const LinearPlan& plan) { return cost(shape, device, plan); });
  return plans;
}

LinearPlan plan_linear(const LinearShape& shape, const DeviceFacts& device) {
  return ranked_plans(shape, device).front();
}

}  // namespace blockscale::plan
