// The Hopper logits kernel's arithmetic.
#include "plan/logits_plan.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "core/indexer/key_fragments.h"

namespace blockscale::plan {
namespace {

LogitsPlan plan_for(int sequences, int next_n, int heads) {
  static constexpr std::int32_t kTable = 0;
  indexer::LogitsProblem problem{};
  problem.q.weights.rows = int64_t{sequences} * next_n;
  problem.q.weights.columns = heads;
  problem.keys.table = {&kTable, next_n};
  return LogitsPlan(problem);
}

TEST(LogitsPlan, EachRowIsInOneEntry) {
  for (const int heads : {8, 64, 200, 512}) {
    for (int next_n = 1; next_n < 20; ++next_n) {
      const LogitsPlan plan = plan_for(3, next_n, heads);
      int next = 0;
      for (int entry = 0; entry < plan.entries; ++entry) {
        const RowRun rows = plan.rows_of(entry);
        EXPECT_EQ(rows.first, next);
        next += rows.count;
        EXPECT_EQ(rows.family, (next - 1) / next_n);
        EXPECT_LE(plan.tiles_of(rows.count), kMostHeadTiles);
      }
      EXPECT_EQ(next, plan.rows);
    }
  }
}

TEST(LogitsPlan, TilesHoldTheRowsHeadsInOrder) {
  for (int heads = 8; heads <= indexer::kMaxHeads; heads += 8) {
    const LogitsPlan plan = plan_for(1, 1, heads);
    const int room = plan.row_halves() * kTileHeads / 2;
    ASSERT_GE(room, heads);
    ASSERT_EQ(plan.most_rows(), kMostHeadTiles * kTileHeads / room);
    for (int column = 0; column < kMostHeadTiles * kTileHeads; ++column) {
      const Head head = plan.head_at(column / 32, column % 32);
      ASSERT_EQ(head.row, column / room);
      ASSERT_EQ(head.number, column % room);
    }
  }
}

struct Work {
  LogitsPlan plan;
  std::vector<Span> spans;
  uint32_t total = 0;

  Work(int entries, std::mt19937& random) : plan(plan_for(entries, 2, 64)), spans(entries) {
    for (Span& span : spans) {
      const auto start = static_cast<int>(random() % 200);
      span.include({start, start + static_cast<int>(random() % 4 * (random() % 3000))});
      total += span.cost(plan);
    }
  }

  void expect_each_page_once(const std::vector<Share>& shares) const {
    std::vector<int> taken(spans.size());
    for (Share share : shares) {
      while (share.left > 0 && share.entry < plan.entries) {
        const int entry = share.entry;
        const indexer::Range pages = share.take(plan, spans[entry]);
        if (pages.start >= pages.end) continue;
        EXPECT_EQ(pages.start, spans[entry].first_page() + taken[entry]);
        taken[entry] += pages.end - pages.start;
      }
    }
    for (int entry = 0; entry < plan.entries; ++entry)
      EXPECT_EQ(taken[entry], spans[entry].pages());
  }
};

TEST(LogitsPlan, EqualRunsTakeEachPageOnce) {
  std::mt19937 random(1);
  for (int entries = 1; entries < 300; entries += 7) {
    const Work work(entries, random);
    const int each = ceil_div(static_cast<int>(work.total), 132);
    std::vector<Share> shares;
    int skipped = 0;
    for (int entry = 0; entry < entries; ++entry) {
      const int cost = work.spans[entry].cost(work.plan);
      for (; skipped < cost; skipped += each) shares.push_back({entry, skipped, each});
      skipped -= cost;
    }
    work.expect_each_page_once(shares);
  }
}

TEST(LogitsPlan, WholeBlocksTakeEachPageOnceAndFitTheGrid) {
  std::mt19937 random(2);
  for (int entries = 1; entries < 132; ++entries) {
    const Work work(entries, random);
    std::vector<Share> shares;
    for (int entry = 0; entry < entries; ++entry) {
      const WholeBlocks own(work.plan, work.spans[entry].cost(work.plan), work.total, 132);
      for (uint32_t block = 0; block < own.count; ++block)
        shares.push_back(own.share(work.plan, entry, block));
    }
    EXPECT_LE(shares.size(), 132U);
    work.expect_each_page_once(shares);
  }
}

TEST(LogitsPlan, OneLongContextAmongShortOnesRefusesWholeBlocks) {
  EXPECT_TRUE(WholeBlocks(plan_for(64, 1, 64), 16394, 18032, 132).is_too_slow);
  EXPECT_FALSE(WholeBlocks(plan_for(8, 1, 64), 266, 8 * 266, 132).is_too_slow);
}

TEST(KeyFragments, SpreadCodesKeepTheirValues) {
  std::mt19937 random(3);
  for (int round = 0; round < 1000; ++round) {
    const auto word = static_cast<uint32_t>(random());
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = indexer::spread_e2m1(word, i);
      ASSERT_EQ(bits_float(pair << 16) * 0x1p126F, e2m1_to_float(word >> 4 * i));
      ASSERT_EQ(bits_float(pair & 0xFFFF0000) * 0x1p126F, e2m1_to_float(word >> (4 * i + 16)));
    }
  }
}

}  // namespace
}  // namespace blockscale::plan
