#include <gtest/gtest.h>

#include <set>

#include "matrices.h"
#include "plan/hyper_plan.h"

namespace blockscale::hyper {
namespace {

using namespace blockscale::testing;

constexpr int64_t kWidth = 64;
constexpr int64_t kColumns = kStreams * kWidth;

// One token whose stream i holds only i + 1. With fn and base zero, every logit is zero.
struct Token {
  Bfloat16s streams{1, kColumns};
  Bfloat16s x{1, kWidth};
  Floats fn{kMixes, kColumns};
  std::vector<float> scale = {1, 1, 1};
  std::vector<float> base = std::vector<float>(kMixes);
  std::vector<float> post = std::vector<float>(4);
  std::vector<float> comb = std::vector<float>(16);

  Token() {
    for (int column = 0; column < kColumns; ++column) {
      const int64_t stream = column / kWidth;
      store(streams.view(), 0, column, static_cast<float>(stream + 1));
    }
  }

  Mixer mixer() { return {read_only(fn.view()), scale.data(), base.data()}; }
};

TEST(Hyper, EvenGatesAverageTheStreams) {
  Token token;
  const MatrixView streams = read_only(token.streams.view());
  pre({}, streams, token.mixer(), {token.x.view()}, {token.post.data(), token.comb.data()});
  EXPECT_EQ(token.x.last(), 5);
  EXPECT_EQ(token.post, std::vector<float>(4, 1));
  for (const float weight : token.comb) EXPECT_NEAR(weight, 0.25, 1e-6);

  Token next;
  const Update update{
      read_only(token.x.view()), {token.post.data(), token.comb.data()}, token.streams.view()};
  post_pre({}, streams, update, next.mixer(), {next.x.view()},
           {next.post.data(), next.comb.data()});
  EXPECT_EQ(token.streams.last(), 7.5);
  EXPECT_EQ(next.x.last(), 15);
}

TEST(Hyper, TheHeadTakesFourRowsOfFn) {
  Token token;
  Mixer mixer = token.mixer();
  const auto call = [&] { head({}, read_only(token.streams.view()), mixer, {token.x.view()}); };
  EXPECT_NE(refusal(call).find("fn must"), std::string::npos);
  mixer.fn.rows = kStreams;
  call();
  EXPECT_EQ(token.x.last(), 5);
}

TEST(HyperPlan, EveryWidthIsCoveredAndEachSenderHasASlotOfItsOwn) {
  using plan::HyperPlan;
  for (int width = kColumnStep; width <= HyperPlan::kMaxWidth; width += kColumnStep) {
    const HyperPlan plan(width);
    ASSERT_GE(plan.ranks * plan.warps * HyperPlan::kWarpColumns, width);
    ASSERT_TRUE(plan.ranks <= HyperPlan::kMaxRanks && plan.warps <= HyperPlan::kMaxWarps);
    for (const int turn : {0, 1}) {
      std::set<std::pair<int, int>> slots;
      for (int rank = 0; rank < plan.ranks; ++rank) {
        int owned = 0;
        for (int token = 0; token < HyperPlan::kTokens; ++token) {
          const int owner = plan.owner(token, turn);
          ASSERT_TRUE(owner < plan.ranks && plan.slot(token, rank) < HyperPlan::kMaxRanks);
          ASSERT_TRUE(slots.emplace(owner, plan.slot(token, rank)).second);
          if (owner == rank) {
            ASSERT_EQ(token, plan.first_owned(rank, turn) + owned++ * plan.ranks);
          }
        }
        ASSERT_EQ(plan.owned_count(rank, turn), owned);
      }
    }
  }
}

TEST(HyperPlan, EveryClusterHasATileAndAllAreResident) {
  for (const int resident : {1, 7, 14}) {
    for (int tiles = 1; tiles < 100; ++tiles) {
      for (const bool constant_fn : {false, true}) {
        const int64_t clusters = plan::hyper_clusters(tiles, resident, constant_fn);
        ASSERT_TRUE(clusters >= 1 && clusters <= smaller(tiles, resident));
      }
    }
  }
  EXPECT_EQ(plan::hyper_clusters(8, 14, false), 4);
}

}  // namespace
}  // namespace blockscale::hyper
