#include "plan/linear_plan.h"

#include <algorithm>

#include "plan/cost_model.h"

namespace blockscale::plan {

std::optional<LinearPlan> make_plan(const LinearShape& shape, const DeviceFacts& device, int tile,
                                    int split) {
  const Tile& size = kTiles.at(tile);
  const int64_t row_tiles = ceil_div(shape.rows, size.rows());
  const int64_t token_tiles = ceil_div(shape.tokens, size.tokens);
  if (row_tiles * token_tiles > kMaxDimension) return std::nullopt;
  Schedule schedule{.row_tiles = static_cast<int>(row_tiles),
                    .token_tiles = static_cast<int>(token_tiles),
                    .tile_tokens = static_cast<int>(ceil_div(shape.tokens, token_tiles)),
                    .first_column = 0,
                    .stages = static_cast<int>(ceil_div(shape.columns, size.stage_k)),
                    .split = split,
                    .clusters = device.clusters.at(size.blocks_per_sm - 1).at(split - 1)};
  if (shape.max_blocks > 0)
    schedule.clusters = std::min(schedule.clusters, shape.max_blocks / split);
  schedule.clusters = std::min(schedule.clusters, schedule.tiles());
  if (schedule.clusters == 0 || split > schedule.stages) return std::nullopt;
  if (split > 1 &&
      (schedule.clusters < schedule.tiles() ||
       Exchange{size.warps(), split}.slots_of(0) * size.warp_sum_bytes() > size.inbox_bytes())) {
    return std::nullopt;
  }
  // A block that has an SM to itself starts too late to prefetch. For the others, this much keeps
  // memory busy between two kernels; more delays their first loads.
  constexpr int kPrefetchBytes = 4608 << 10;
  const int stage_bytes = size.rows() * size.stage_k / 2;
  const int prefetch = size.blocks_per_sm == 1
                           ? 0
                           : ceil_div(kPrefetchBytes / (schedule.clusters * split), stage_bytes);
  return LinearPlan{tile, schedule, shape.can_stage && size.can_stage() && split == 1, prefetch};
}

std::vector<LinearPlan> all_plans(const LinearShape& shape, const DeviceFacts& device) {
  // A token's sums are the same in every tile, but not under every split.
  const int max_split = shape.batch_invariant ? 1 : kMaxSplit;
  std::vector<LinearPlan> plans;
  for (int tile = 0; tile < static_cast<int>(kTiles.size()); ++tile) {
    for (int split = 1; split <= max_split; ++split) {
      if (const auto plan = make_plan(shape, device, tile, split)) plans.push_back(*plan);
    }
  }
  return plans;
}

LinearPlan plan_linear(const LinearShape& shape, const DeviceFacts& device) {
  // Ranking takes longer than a launch, and a model repeats a few shapes.
  struct Entry {
    LinearShape shape;
    DeviceFacts device;
    LinearPlan plan;
  };
  thread_local std::array<Entry, 61> recent{};
  Entry& entry = recent.at((shape.tokens * 1021 + shape.rows * 37 + shape.columns) % recent.size());
  if (entry.shape != shape || entry.device != device) {
    entry = {shape, device,
             std::ranges::min(all_plans(shape, device), {}, [&](const LinearPlan& plan) {
               return CostModel{}.nanoseconds(shape, device, plan);
             })};
  }
  return entry.plan;
}

}  // namespace blockscale::plan
