#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "plan/linear_plan.h"
#include "plan/portable_plan.h"

namespace blockscale::plan {
namespace {

constexpr std::array kPairings = {Pairing::kNvfp4Bf16, Pairing::kMxfp4Fp8,  Pairing::kFp8Fp8,
                                  Pairing::kBf16Bf16,  Pairing::kRowFp8Fp8, Pairing::kFineFp8Fp8,
                                  Pairing::kFp8Bf16};

void expect_covers_once(const LinearShape& shape, const LinearPlan& plan) {
  const Schedule& schedule = plan.schedule;
  const Tiling& tiling = schedule.tiling;
  const Tile& size = tiles(shape.pairing)[plan.tile];
  const Groups groups{Grouping::kBatched, shape.groups, static_cast<int>(shape.tokens)};
  std::set<std::tuple<int, int, int>> seen;
  int64_t covered = 0;
  for (int index = 0; tiling.batched_work(groups, index).tokens != 0; ++index) {
    const Work work = tiling.batched_work(groups, index);
    ASSERT_TRUE(work.group < shape.groups && work.row % tiling.tile_rows == 0 &&
                work.token % tiling.tile_tokens == 0 && work.token + work.tokens <= shape.tokens);
    ASSERT_TRUE(seen.emplace(work.group, work.row, work.token).second);
    covered += work.tokens * smaller<int64_t>(tiling.tile_rows, shape.rows - work.row);
  }
  EXPECT_EQ(covered, shape.groups * shape.tokens * shape.rows);
  EXPECT_LE(tiling.tile_tokens, size.tokens);
  int next = 0;
  for (int rank = 0; rank < schedule.split; ++rank) {
    ASSERT_EQ(schedule.stage_range(rank).begin, next);
    ASSERT_GT(schedule.stage_range(rank).end, next);
    next = schedule.stage_range(rank).end;
  }
  EXPECT_EQ(next, ceil_div(shape.columns, size.stage_k));
  EXPECT_TRUE(schedule.split == 1 || (schedule.clusters == std::ssize(seen) && !plan.staged));
}

TEST(Plan, EveryPlanCoversItsProblemOnce) {
  for (const Pairing pairing : kPairings) {
    for (const int64_t tokens : {1, 17, 129, 1025}) {
      for (const int64_t rows : {1, 232, 2880}) {
        for (const int64_t columns : {16, 576, 7168}) {
          LinearShape shape{tokens, rows, columns, true, false, 0, pairing};
          shape.groups = columns == 576 ? 3 : 1;
          for (const LinearPlan& plan : all_plans(shape, kH100))
            ASSERT_NO_FATAL_FAILURE(expect_covers_once(shape, plan));
        }
      }
    }
  }
}

// Returns how many token tiles the segments need.
int64_t expect_segments_within_bounds(const Groups& groups, int tile_tokens) {
  int start = 0;
  int used = 0;
  int64_t token_tiles = 0;
  for (int number = 0; number < groups.segments(); ++number) {
    start = larger(start, groups.least_start(number));
    const Segment segment = groups.segment(number, start);
    if (segment.tokens == 0) continue;
    EXPECT_TRUE(segment.group >= 0 && segment.group < groups.count && segment.tokens > 0);
    EXPECT_GE(segment.first_token, groups.is_stacked() ? 0 : used);
    used = segment.first_token + segment.tokens;
    EXPECT_LE(used, groups.tokens);
    token_tiles += ceil_div(segment.tokens, tile_tokens);
  }
  return token_tiles;
}

TEST(Plan, NoIndexLeadsOutsideTheTensorsOrBeyondTheGrid) {
  std::mt19937 random;
  for (int round = 0; round < 3000; ++round) {
    const int tokens = 1 + static_cast<int>(random() % 400);
    const int count = 1 + static_cast<int>(random() % 12);
    const auto kind = static_cast<Grouping>(1 + round % 3);
    std::vector<std::int32_t> index(tokens + count);
    const int range = kind == Grouping::kIndexed ? count : tokens;
    for (auto& value : index)
      value = static_cast<int>(random() % 8 == 0 ? random() : random() % (range + 2) - 1);
    if (round % 2 == 0) std::sort(index.begin(), index.begin() + count + 1);
    const Groups groups{kind, count, tokens, index.data()};
    const int tile_tokens = 1 + static_cast<int>(random() % 200);
    ASSERT_LE(expect_segments_within_bounds(groups, tile_tokens),
              most_token_tiles(groups, tile_tokens));
  }
}

TEST(Plan, EveryGroupingHasAPlanOnOneSm) {
  for (const Pairing pairing : kPairings) {
    for (const Grouping kind : {Grouping::kMasked, Grouping::kOffsets, Grouping::kIndexed}) {
      for (const int64_t tokens : {1, 5, 100000}) {
        const LinearPlan plan =
            plan_linear({tokens, 512, 512, true, false, 1, pairing, false, kind, 40, 1}, kH100);
        EXPECT_EQ(plan.schedule.clusters * plan.schedule.split, 1);
        EXPECT_GT(plan.likely_tiles(), 0);
        EXPECT_TRUE(kind != Grouping::kIndexed || plan.schedule.tiling.tile_tokens % 8 == 0);
      }
    }
  }
}

TEST(Plan, IndexedTilesTakeWholeRunsAndSpanThemForLargeGroups) {
  const auto tokens_of = [](int64_t rows, int groups, int64_t expected) {
    const LinearShape shape{
        rows,   4096,    4096, true, false, 0, Pairing::kFp8Fp8, false, Grouping::kIndexed,
        groups, expected};
    return plan_linear(shape, kH100).schedule.tiling.tile_tokens;
  };
  EXPECT_EQ(tokens_of(768, 256, 128), 128);
  EXPECT_EQ(tokens_of(32640, 256, 128), 128);
  EXPECT_EQ(tokens_of(16384, 32, 512), 256);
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

TEST(Plan, BlocksAreKeptApartOnlyIfAllStillRunAtOnce) {
  LinearShape shape{16, 7168, 7168, true, false, 0};
  EXPECT_FALSE(plan_linear(shape, kH100).keeps_blocks_apart);
  shape.follows_small_kernel = true;
  EXPECT_TRUE(plan_linear(shape, kH100).keeps_blocks_apart);
  for (const LinearPlan& plan : all_plans(shape, kH100)) {
    EXPECT_TRUE(!plan.keeps_blocks_apart ||
                plan.schedule.clusters <= kH100.clusters[0].at(plan.schedule.split - 1));
  }
}

TEST(Plan, TheProjectionsBlocksAreKeptApart) {
  LinearShape shape{16, 1024, 4096, true, false, 0, Pairing::kFp8Fp8};
  shape.groups = 8;
  EXPECT_TRUE(plan_linear(shape, kH100).keeps_blocks_apart);
  shape.groups = 16;
  for (const LinearPlan& plan : all_plans(shape, kH100))
    EXPECT_TRUE(plan.schedule.clusters <= 132 || !plan.keeps_blocks_apart);
}

TEST(Plan, PortableTilesSplitKOnlyIfAllowed) {
  const auto parts = [](int tokens, int64_t rows, bool batch_invariant) {
    const Groups groups{Grouping::kBatched, 1, tokens};
    return kPortableTiles.at(choose_portable_tile({groups, rows, 7168, 132, batch_invariant}))
        .parts;
  };
  EXPECT_GT(parts(16, 7168, false), 1);
  for (const int tokens : {1, 16, 33, 200, 4096, 1 << 30}) {
    for (const int64_t rows : {1, 512, 7168, 65536}) EXPECT_EQ(parts(tokens, rows, true), 1);
  }
}

TEST(Plan, TheLargestShapesHaveAPlan) {
  EXPECT_GT(plan_linear({kMaxDimension, 511, 16, true, false, 0}, kH100).likely_tiles(), 0);
  EXPECT_GT(plan_linear({1, kMaxDimension, kMaxDimension, true, false, 0}, kH100).likely_tiles(),
            0);
}

TEST(Plan, APackedWeightFindsItsPairing) {
  const auto find = [](Format format, InputFormat input_format) {
    return pairing_of({.format = format, .input_format = input_format});
  };
  EXPECT_EQ(find(Format::kNvfp4, InputFormat::kBf16), Pairing::kNvfp4Bf16);
  EXPECT_EQ(find(Format::kMxfp4, InputFormat::kBf16), Pairing::kMxfp4Bf16);
  EXPECT_EQ(find(Format::kMxfp4, InputFormat::kFp8), Pairing::kMxfp4Fp8);
  EXPECT_EQ(find(Format::kNvfp4, InputFormat::kFp8), std::nullopt);
  EXPECT_EQ(find(Format{kFormatCount}, InputFormat::kFp8), std::nullopt);
}

}  // namespace
}  // namespace blockscale::plan
