#include <gtest/gtest.h>

#include <set>

#include "plan/linear_plan.h"

namespace blockscale::plan {
namespace {

void expect_covers_once(const LinearShape& shape, const LinearPlan& plan) {
  const Schedule& schedule = plan.schedule;
  const Tile& size = kTiles.at(plan.tile);
  std::set<std::pair<int, int>> seen;
  for (int index = 0; index < schedule.tiles(); ++index) {
    const TileIndex tile = schedule.tile(index);
    ASSERT_LT(tile.row * size.rows(), shape.rows);
    ASSERT_LT(tile.token * schedule.tile_tokens, shape.tokens);
    ASSERT_TRUE(seen.emplace(tile.row, tile.token).second);
  }
  EXPECT_GE(schedule.row_tiles * size.rows(), shape.rows);
  EXPECT_GE(schedule.token_tiles * schedule.tile_tokens, shape.tokens);
  EXPECT_LE(schedule.tile_tokens, size.tokens);
  int next = 0;
  for (int rank = 0; rank < schedule.split; ++rank) {
    ASSERT_EQ(schedule.stage_range(rank).begin, next);
    ASSERT_GT(schedule.stage_range(rank).end, next);
    next = schedule.stage_range(rank).end;
  }
  EXPECT_EQ(next, ceil_div(shape.columns, size.stage_k));
  EXPECT_TRUE(schedule.split == 1 || (schedule.clusters == schedule.tiles() && !plan.staged));
}

TEST(Plan, EveryPlanCoversItsProblemOnce) {
  for (const int64_t tokens : {1, 17, 129, 1025}) {
    for (const int64_t rows : {1, 232, 2880}) {
      for (const int64_t columns : {16, 576, 7168}) {
        const LinearShape shape{tokens, rows, columns, true, false, 0};
        for (const LinearPlan& plan : all_plans(shape, kH100))
          ASSERT_NO_FATAL_FAILURE(expect_covers_once(shape, plan));
      }
    }
  }
}

TEST(Plan, EachSenderHasASlotOfItsOwn) {
  for (const int warps : {4, 8, 12}) {
    for (int split = 2; split <= kMaxSplit; ++split) {
      const Exchange exchange{warps, split};
      std::vector<std::set<int>> slots(split);
      for (int i = 0; i < warps * split; ++i) {
        const int warp = i / split;
        const int owner = exchange.owner(warp);
        ASSERT_EQ(owner, warp % split);
        if (i % split == owner) continue;
        const int slot = exchange.slot(warp, i % split);
        EXPECT_TRUE(slots[owner].insert(slot).second);
        EXPECT_LT(static_cast<unsigned>(slot - exchange.first_slot(warp)), split - 1U);
        EXPECT_LT(slot, exchange.slots_of(owner));
      }
      for (int rank = 0; rank < split; ++rank)
        EXPECT_EQ(std::ssize(slots[rank]), exchange.slots_of(rank));
    }
  }
}

TEST(Plan, OptionsAreObeyed) {
  for (const int64_t tokens : {1, 64, 4096}) {
    EXPECT_EQ(plan_linear({tokens, 512, 8192, true, true, 0}, kH100).schedule.split, 1);
    EXPECT_FALSE(plan_linear({tokens, 512, 8192, false, false, 0}, kH100).staged);
    for (const int limit : {1, 3, 40}) {
      const Schedule schedule =
          plan_linear({tokens, 7168, 7168, true, false, limit}, kH100).schedule;
      EXPECT_LE(schedule.clusters * schedule.split, limit);
    }
  }
}

TEST(Plan, DecodeSizesSpreadOverMostSms) {
  for (const int64_t rows : {1536, 4096, 7168}) {
    const Schedule schedule = plan_linear({1, rows, 7168, true, false, 0}, kH100).schedule;
    EXPECT_GE(schedule.clusters * schedule.split, 90);
  }
}

TEST(Plan, TheLargestShapesHaveAPlan) {
  EXPECT_GT(plan_linear({kMaxDimension, 511, 16, true, false, 0}, kH100).schedule.tiles(), 0);
  EXPECT_GT(plan_linear({1, kMaxDimension, kMaxDimension, true, false, 0}, kH100).schedule.tiles(),
            0);
}

}  // namespace
}  // namespace blockscale::plan
