// The schedule of the Hopper kernel for ragged tokens, with loops in place of its warps.
#include "plan/ragged_plan.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace blockscale::plan {
namespace {

using indexer::kPageKeys;
using indexer::TokenKeys;

LogitsPlan plan_for(int heads) {
  indexer::LogitsProblem problem{};
  problem.q.weights.rows = 1;
  problem.q.weights.columns = heads;
  return LogitsPlan(problem);
}

class Schedule {
 public:
  Schedule(std::vector<TokenKeys> tokens, int heads)
      : tokens_(std::move(tokens)), plan_(plan_for(heads)) {
    plan_.rows = static_cast<int>(tokens_.size());
    plan_.staging_cost = staging_cost(plan_, 4);  // so that only some batches have one
    tokens_.resize(round_up(tokens_.size(), kBundleTokens));
    for (size_t first = 0; first < tokens_.size(); first += kBundleTokens) {
      const TokenKeys* bundle = &tokens_[first];
      uint32_t breaks = 1;
      for (int place = 1; place < kBundleTokens; ++place)
        breaks |= continues(bundle[place - 1], bundle[place]) ? 0 : 1U << place;
      for (int place = 0; place < kBundleTokens; ++place) {
        const int rows = rows_led_by(place, breaks, plan_.most_rows());
        entries_.emplace_back(plan_, rows, bundle[place + larger(rows - 1, 0)].count);
        before_.push_back(total_);
        total_ += entries_.back().cost();
      }
    }
    before_.push_back(total_);
  }

  // The rows of each entry that has work.
  std::vector<int> sizes() const {
    std::vector<int> sizes;
    for (const RaggedEntry& entry : entries_) {
      if (entry.cost() > 0) sizes.push_back(entry.rows);
    }
    return sizes;
  }

  // A share counts from the first of its warp's bundles.
  std::vector<Share> equal_runs(int blocks, int warp_bundles) const {
    const int each = ceil_div(total_, blocks);
    std::vector<Share> shares;
    for (int start = 0, token = 0; start < total_; start += each) {
      while (before_[token + 1] <= start) ++token;
      const int first = token - token % (warp_bundles * kBundleTokens);
      shares.push_back(
          {first / kBundleTokens, start - before_[first], smaller(each, total_ - start)});
    }
    return shares;
  }

  std::vector<Share> whole_blocks(int blocks) const {
    const LogitsPlan plan = with_ragged_entries(plan_, static_cast<int>(sizes().size()));
    std::vector<Share> shares;
    for (int token = 0; token < std::ssize(entries_); ++token) {
      const WholeBlocks own(plan, entries_[token].cost(), total_, blocks);
      for (uint32_t block = 0; block < own.count; ++block) {
        shares.push_back(own.share(plan, token / kBundleTokens, block));
        shares.back().skipped += before_[token] - before_[token - token % kBundleTokens];
      }
    }
    return shares;
  }

  // Calls visit(the entry's first token, its pages).
  template <class Visit>
  void walk(Share share, Visit visit) const {
    while (!is_spent(share)) {
      const int first = share.entry * kBundleTokens;
      ASSERT_LT(first, std::ssize(tokens_));
      for (int token = first; token < first + kBundleTokens; ++token) {
        const indexer::Range pages =
            entries_[token].pages_in(share, before_[token] - before_[first]);
        if (pages.start < pages.end) visit(token, pages);
      }
      share = after_bundle(share, before_[first + kBundleTokens] - before_[first]);
    }
  }

  void expect_each_key_once(const std::vector<Share>& shares) const {
    std::vector<int> scored(tokens_.size());
    const auto score = [&](int first, indexer::Range pages) {
      const int rows = entries_[first].rows;
      EXPECT_LE(plan_.tiles_of(rows), kMostHeadTiles);
      EXPECT_LT((pages.end - 1) * kPageKeys, tokens_[first + rows - 1].count);
      for (int token = first; token < first + rows; ++token) {
        EXPECT_EQ(tokens_[token].request, tokens_[first].request);
        EXPECT_EQ(scored[token], smaller(pages.start * kPageKeys, tokens_[token].count));
        scored[token] = smaller(pages.end * kPageKeys, tokens_[token].count);
      }
    };
    for (const Share& share : shares) walk(share, score);
    for (size_t token = 0; token < tokens_.size(); ++token)
      EXPECT_EQ(scored[token], tokens_[token].count);
  }

 private:
  std::vector<TokenKeys> tokens_;
  LogitsPlan plan_;
  std::vector<RaggedEntry> entries_;
  std::vector<int> before_;
  int total_ = 0;
};

void add_request(std::vector<TokenKeys>& tokens, int request, int first_position, int count) {
  for (int i = 0; i < count; ++i) tokens.push_back({request, (first_position + i + 1) / 4});
}

// Decode tokens, drafts and prompts. Requests may repeat and go back, and some tokens score
// nothing.
std::vector<TokenKeys> random_tokens(size_t count, std::mt19937& random) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  std::vector<TokenKeys> tokens;
  while (tokens.size() < count) {
    add_request(tokens, below(3), below(2) == 0 ? below(300) : below(40000),
                1 + below(2) * below(50));
    if (below(4) == 0) tokens.resize(tokens.size() + below(70));
  }
  tokens.resize(count);
  return tokens;
}

TEST(RaggedPlan, NeighboursOfOneRequestShareTheirPages) {
  std::vector<TokenKeys> tokens;
  add_request(tokens, 0, 5000, 1);
  add_request(tokens, 1, 5000, 3);
  add_request(tokens, 2, 5000, 37);
  EXPECT_EQ(Schedule(tokens, 64).sizes(), (std::vector{1, 3, 8, 8, 8, 4, 8, 1}));
  EXPECT_EQ(Schedule(tokens, 32).sizes(), (std::vector{1, 3, 16, 12, 9}));
}

TEST(RaggedPlan, EqualRunsScoreEachKeyOnce) {
  std::mt19937 random(1);
  for (int heads = 8; heads <= indexer::kMaxRawHeads; heads += 8) {
    for (const int count : {1, 2, 31, 33, 64, 200, 513, 1500}) {
      const Schedule schedule(random_tokens(count, random), heads);
      for (const int blocks : {1, 3, 132}) {
        const std::vector<Share> shares = schedule.equal_runs(blocks, ceil_div(count, 512));
        EXPECT_LE(std::ssize(shares), blocks);
        schedule.expect_each_key_once(shares);
      }
    }
  }
}

TEST(RaggedPlan, WholeBlocksScoreEachKeyOnceAndFitTheGrid) {
  std::mt19937 random(2);
  for (int count = 1; count < 132; ++count) {
    const Schedule schedule(random_tokens(count, random), 64);
    const std::vector<Share> shares = schedule.whole_blocks(132);
    EXPECT_LE(shares.size(), 132U);
    schedule.expect_each_key_once(shares);
    for (const Share& share : shares) {
      int starts = 0;
      schedule.walk(share, [&](int /*token*/, indexer::Range /*pages*/) { ++starts; });
      EXPECT_LE(starts, 1);
    }
  }
}

TEST(RaggedPlan, ABlockTakesFewerPagesOfAPromptThanOfADecodeToken) {
  std::vector<TokenKeys> tokens;
  add_request(tokens, 0, 400000, 1);
  add_request(tokens, 1, 400000, 8);
  const Schedule schedule(tokens, 64);
  int most[2] = {};
  for (const Share& share : schedule.equal_runs(132, 1)) {
    schedule.walk(share, [&](int token, indexer::Range pages) {
      most[token] = larger(most[token], pages.end - pages.start);
    });
  }
  EXPECT_NEAR(most[0], 4 * most[1], 4);
}

}  // namespace
}  // namespace blockscale::plan
