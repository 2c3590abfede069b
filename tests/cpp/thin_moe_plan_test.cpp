#include "plan/thin_moe_plan.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

namespace blockscale::plan {
namespace {

ThinMoeShape flash(int tokens, int width) {
  return {tokens, 6, 4096, width, width, true, true, 256, 132};
}

TEST(ThinMoe, EachJobIsDealtOnce) {
  for (const thin_moe::Deal deal :
       {thin_moe::Deal{132, 64, 2}, {132, 0, 1}, {8, 8, 2}, {4, 1, 2}, {2, 1, 5}}) {
    std::vector<int> takers(700);
    for (int worker = 0; worker < deal.workers; ++worker) {
      for (int n = 0; deal.job(worker, n) < 700; ++n) {
        ASSERT_LT(deal.job(worker, n), deal.job(worker, n + 1));
        ++takers.at(deal.job(worker, n));
      }
    }
    EXPECT_EQ(takers, std::vector<int>(700, 1));
  }
}

TEST(ThinMoe, ATileHasEachTokensFirstSlot) {
  const std::array<std::array<int, 8>, 3> ids = {
      {{1, 2, 3, 4095, -1, -1, -1, -1}, {4, 5, 5, -1, -1, -1, -1, -1}, {0, 1, 2, 3, 4, 6, 7, 5}}};
  std::array<thin_moe::Choice, 3> choices{};
  for (int i = 0; i < 24; ++i) choices.at(i / 8).set(i % 8, ids.at(i / 8).at(i % 8));
  EXPECT_EQ(choices[0].expert(3), 4095);
  EXPECT_EQ(choices[0].expert(7), -1);
  const thin_moe::Tile tile = thin_moe::find_tile(choices.data(), 3, 5);
  EXPECT_EQ(tile.tokens, 0b110U);
  EXPECT_EQ(tile.tokens_after(1), 0b100U);
  EXPECT_EQ(tile.row(1, 8), 9);
  EXPECT_EQ(tile.row(2, 8), 23);
  EXPECT_TRUE(tile.is_led_by(1, 1));
  EXPECT_FALSE(tile.is_led_by(1, 2) || tile.is_led_by(2, 7));
}

TEST(ThinMoe, BothModelsHaveAPlanThatFitsAnSm) {
  for (int tokens = 1; tokens <= thin_moe::kMaxTokens; ++tokens) {
    for (const ThinMoeShape& shape :
         {flash(tokens, 2048), flash(tokens, 256),
          ThinMoeShape{tokens, 6, 7168, 3072, 3072, true, true, 384, 132},
          ThinMoeShape{tokens, 6, 7168, 384, 384, true, true, 384, 132}}) {
      const ThinMoePlan plan = plan_thin_moe(shape).value_or(ThinMoePlan{});
      for (const ThinMoeLaunch& launch : {plan.gate_up, plan.down}) {
        EXPECT_GE(launch.width, tokens);
        EXPECT_GE(launch.slots, 3);
        EXPECT_LE(launch.blocks, shape.sms);
        EXPECT_LE(launch.shared_bytes(), 227 << 10);
      }
    }
  }
}

TEST(ThinMoe, TheKernelsShareAnSmWhereLatencyMatters) {
  for (const ThinMoeShape& shape : {flash(1, 2048), flash(4, 2048), flash(1, 256), flash(8, 256)}) {
    const std::optional<ThinMoePlan> plan = plan_thin_moe(shape);
    EXPECT_TRUE(plan && plan->shares_sms());
  }
}

TEST(ThinMoe, AClusterOfTheFirstKernelHasOneJob) {
  const ThinMoeLaunch launch = plan_thin_moe(flash(1, 256)).value_or(ThinMoePlan{}).gate_up;
  ASSERT_EQ(launch.cluster, 2);
  for (int worker = 0; worker < launch.blocks / 2; ++worker)
    EXPECT_GE(launch.deal.job(worker, worker < launch.deal.busy ? 0 : 1), 6 * 8);
  EXPECT_EQ(plan_thin_moe(flash(2, 256)).value_or(ThinMoePlan{}).gate_up.cluster, 1);
}

TEST(ThinMoe, OtherShapesHaveNoPlan) {
  EXPECT_FALSE(plan_thin_moe(flash(17, 256)));
  EXPECT_FALSE(plan_thin_moe(flash(1, 288)));
  EXPECT_FALSE(plan_thin_moe({1, 6, 4096, 256, 256, true, true, 256, 63}));
}

}  // namespace
}  // namespace blockscale::plan
