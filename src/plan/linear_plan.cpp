#include "plan/linear_plan.h"

#include <algorithm>
#include <cmath>

#include "plan/cost_model.h"

namespace blockscale::plan {
namespace {

Groups groups_of(const LinearShape& shape) {
  return {shape.grouping, shape.groups, static_cast<int>(shape.tokens)};
}

// How many tokens a segment should be planned for. Random routing seldom gives a group more.
int64_t planned_tokens(const LinearShape& shape) {
  if (shape.grouping == Grouping::kBatched) return shape.tokens;
  if (shape.grouping == Grouping::kIndexed)
    return smaller(shape.tokens, round_up(shape.expected_tokens, int64_t{kIndexedRun}));
  const auto spread =
      static_cast<int64_t>(2 * std::sqrt(static_cast<double>(shape.expected_tokens)));
  return smaller(shape.tokens, shape.expected_tokens + spread);
}

int likely_segments(const LinearShape& shape) {
  const Groups groups = groups_of(shape);
  return smaller(groups.count,
                 shape.grouping == Grouping::kOffsets ? groups.tokens : groups.segments());
}

// Where the host knows the number of tokens, tiles take even shares of them.
Tiling make_tiling(const LinearShape& shape, const Tile& size) {
  const int64_t most = shape.grouping == Grouping::kIndexed ? planned_tokens(shape) : shape.tokens;
  const bool is_known =
      shape.grouping == Grouping::kBatched || shape.grouping == Grouping::kIndexed;
  int64_t tokens =
      is_known ? ceil_div(most, ceil_div(most, size.tokens)) : smaller<int64_t>(most, size.tokens);
  if (size.form == Form::kTokenSlabs) tokens = round_up(tokens, 16);       // a warp's share
  if (shape.grouping == Grouping::kIndexed) tokens = round_up(tokens, 8);  // for zero_padding()
  const int rows = size.rows();
  return {.tile_rows = rows,
          .tile_tokens = static_cast<int>(tokens),
          .row_tiles = static_cast<int>(ceil_div(shape.rows, rows)),
          .token_tiles = static_cast<int>(ceil_div(shape.tokens, tokens))};
}

// What the cost model cannot see. It is fitted on batches.
bool is_wasteful(const LinearShape& shape, const Tile& size) {
  // Where the weights are the larger operand, too few of them would be on their way at a time.
  if (size.form == Form::kTokenSlabs && size.tokens == 64 && planned_tokens(shape) <= shape.rows)
    return true;
  if (shape.grouping == Grouping::kBatched) return false;
  // A run's further tiles would mostly multiply padding.
  const int widest = std::ranges::max(tiles(shape.pairing), {}, &Tile::tokens).tokens;
  if (shape.grouping == Grouping::kIndexed &&
      size.tokens <
          smaller<int64_t>(shape.tokens, widest < kIndexedRun ? kIndexedRun / 2 : kIndexedRun))
    return true;
  // Memory bounds such groups. Taller tiles end unevenly, and shorter ones load more of x.
  return size.form == Form::kTokenSlabs && size.rows() != 128 &&
         planned_tokens(shape) <= size.tokens;
}

// A block that has an SM to itself starts too late to prefetch. For the others, this much keeps
// memory busy between two kernels; more delays their first loads.
int prefetch_stages(const LinearShape& shape, const Tile& size, const Schedule& schedule) {
  constexpr int kPrefetchBytes = 3584 << 10;
  if (size.blocks_per_sm == 1 || shape.grouping != Grouping::kBatched) return 0;
  const int stage_bytes = size.rows() * size.stage_k * weight_bits(shape.pairing) / 8;
  return ceil_div(kPrefetchBytes / (schedule.clusters * schedule.split), stage_bytes);
}

// A GPU gives blocks to whichever SMs have the most room when the kernel starts, so some may get
// two and others none. Preventing that costs the overlap with a prior GEMM, up to a microsecond.
bool keeps_blocks_apart(const LinearShape& shape, const DeviceFacts& device,
                        const Schedule& schedule) {
  const int room = device.clusters[0].at(schedule.split - 1);
  if (schedule.clusters > room) return false;
  // Two FP4 blocks decode at half the speed, and a small kernel holds just some of the SMs.
  if (is_packed(shape.pairing)) return shape.follows_small_kernel;
  // FP8 pairs arise when nearly every SM has a block, and add up to a quarter to the time.
  constexpr int64_t kLongColumns = 4096;
  return schedule.split == 1 && schedule.clusters * 8 > room * 7 && shape.columns >= kLongColumns;
}

}  // namespace

std::optional<LinearPlan> make_plan(const LinearShape& shape, const DeviceFacts& device, int tile,
                                    int split) {
  const Tile& size = tiles(shape.pairing)[tile];
  const Tiling tiling = make_tiling(shape, size);
  const int64_t most = most_token_tiles(groups_of(shape), tiling.tile_tokens) * tiling.row_tiles;
  if (most > kMaxDimension || (split > 1 && !size.can_split())) return std::nullopt;
  if (is_wasteful(shape, size)) return std::nullopt;
  Schedule schedule{.tiling = tiling,
                    .first_column = 0,
                    .stages = static_cast<int>(ceil_div(shape.columns, size.stage_k)),
                    .split = split,
                    .clusters = device.clusters.at(size.blocks_per_sm - 1).at(split - 1)};
  if (shape.max_blocks > 0)
    schedule.clusters = std::min(schedule.clusters, shape.max_blocks / split);
  schedule.clusters = std::min(schedule.clusters, static_cast<int>(most));
  if (schedule.clusters == 0 || split > schedule.stages) return std::nullopt;
  if (split > 1 &&
      (schedule.clusters < most ||
       Exchange{size.warps(), split}.slots_of(0) * size.warp_sum_bytes() > size.inbox_bytes())) {
    return std::nullopt;
  }
  // Over a few rounds, equal shares keep the blocks that have operands in common in step.
  const int64_t rounds = ceil_div(most, schedule.clusters);
  if (size.form == Form::kTokenSlabs && shape.grouping == Grouping::kBatched && rounds <= 8)
    schedule.clusters = static_cast<int>(ceil_div(most, rounds));
  const int segments = likely_segments(shape);
  const int64_t token_tiles = smaller(ceil_div(planned_tokens(shape), tiling.tile_tokens),
                                      most / tiling.row_tiles / segments);
  return LinearPlan{tile,
                    schedule,
                    shape.can_stage && size.can_stage() && split == 1,
                    prefetch_stages(shape, size, schedule),
                    segments,
                    static_cast<int>(token_tiles),
                    keeps_blocks_apart(shape, device, schedule)};
}

std::vector<LinearPlan> all_plans(const LinearShape& shape, const DeviceFacts& device) {
  // A token's sums are the same in every tile, but not under every split.
  const int max_split = shape.batch_invariant ? 1 : kMaxSplit;
  std::vector<LinearPlan> plans;
  for (int tile = 0; tile < std::ssize(tiles(shape.pairing)); ++tile) {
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
  const int64_t kind = static_cast<int>(shape.pairing) * 4 + static_cast<int>(shape.grouping);
  Entry& entry =
      recent.at((shape.tokens * 1021 + shape.rows * 37 + shape.columns + kind) % recent.size());
  if (entry.shape != shape || entry.device != device) {
    const CostModel& model = cost_model(shape.pairing);
    entry = {shape, device,
             std::ranges::min(all_plans(shape, device), {}, [&](const LinearPlan& plan) {
               return model.nanoseconds(shape, device, plan);
             })};
  }
  return entry.plan;
}

}  // namespace blockscale::plan
