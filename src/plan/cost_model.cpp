#include "plan/cost_model.h"

#include <cmath>

namespace blockscale::plan {
namespace {

// The larger of two limits, and somewhat more when they are close.
double soft_max(double a, double b) {
  const double sum = a * a * a * a + b * b * b * b;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

double CostModel::nanoseconds(const LinearShape& shape, const DeviceFacts& device,
                              const LinearPlan& plan) const {
  const Tile& size = kTiles.at(plan.tile);
  const Schedule& schedule = plan.schedule;
  const int split = schedule.split;
  const int spread_clusters = smaller(schedule.clusters, device.clusters[0].at(split - 1));
  const double rounds = ceil_div(schedule.tiles(), schedule.clusters);
  const double busy = smaller(1.0, 1.0 * schedule.clusters * split / device.clusters[0][0]);
  double tiles_per_sm = ceil_div(schedule.tiles(), larger(spread_clusters, 1));
  if (size.blocks_per_sm == 2 && split > 2 && tiles_per_sm == 1) tiles_per_sm += collision * busy;

  const double stages = ceil_div(schedule.stages, split);
  const double steps = size.stage_k / 16.0;  // in a stage
  const int slabs = size.groups * size.slabs;
  const double step =
      soft_max(decode_step, tensor_step_per_token * size.tokens * (1 + crowding * busy));
  const double lone = soft_max(lone_step, lone_step_per_token * size.tokens);
  const double compute = stages * larger(tiles_per_sm * (slabs * step * steps + stage),
                                         rounds * (size.slabs * lone * steps + lone_stage));

  const auto columns = static_cast<double>(shape.columns);
  const auto tokens = static_cast<double>(shape.tokens);
  const double weight_bytes = static_cast<double>(shape.rows) * columns * 0.55;
  const double x_bytes = tokens * columns * 2;
  const double sm_bytes =
      tiles_per_sm * stages * steps * (slabs * slab::kRows * 0.55 + schedule.tile_tokens * 2) * 16;
  const double cache_bytes = weight_bytes * schedule.token_tiles + x_bytes * schedule.row_tiles;
  const double loads =
      soft_max(soft_max((weight_bytes + x_bytes) * memory_byte, cache_bytes * cache_byte),
               sm_bytes * sm_byte);

  double ending =
      tile + size.tokens * slabs * (plan.staged ? store_per_token : direct_store_per_token);
  if (split > 1) {
    ending += exchange + split * exchange_per_rank +
              Exchange{size.warps(), split}.slots_of(0) * size.warp_sum_bytes() * exchange_byte;
  }
  const double start = size.blocks_per_sm == 1 ? late_start : (tiles_per_sm >= 2 ? full_sm : 0);
  return launch + start + soft_max(compute, loads) + rounds * ending;
}

}  // namespace blockscale::plan
