#include "plan/thin_plan.h"

#include <gtest/gtest.h>

namespace blockscale::plan {
namespace {

ThinShape shape_of(int tokens, int columns, std::initializer_list<ThinShape::Weight> weights) {
  ThinShape shape{tokens, columns, 0};
  for (const ThinShape::Weight& weight : weights) shape.weights.at(shape.count++) = weight;
  return shape;
}

void expect_covers_and_fits(const ThinShape& shape, const ThinPlan& plan) {
  int longest = 0;
  int next = 0;
  for (int rank = 0; rank < plan.split; ++rank) {
    const StageRange steps = plan.step_range(rank);
    ASSERT_TRUE(steps.begin == next && steps.end > next);
    longest = larger(longest, steps.end - steps.begin);
    next = steps.end;
  }
  EXPECT_EQ(next, ceil_div(shape.columns, ThinPlan::kStepColumns));
  EXPECT_GE(plan.width, shape.tokens);
  EXPECT_LE(plan.width * longest, 8 * ThinPlan::kMaxSteps);
  for (int i = 0; i < shape.count; ++i) {
    const auto [rows, value_bytes] = shape.weights.at(i);
    EXPECT_EQ(plan.first_cluster.at(i + 1) - plan.first_cluster.at(i),
              ceil_div(rows, plan.slabs.at(i) * slab::kRows));
    EXPECT_GE(plan.x_bytes, plan.width * longest * ThinPlan::kStepColumns * value_bytes);
    EXPECT_GE(plan.slots, smaller(longest * value_bytes, 2)) << "stages are multiplied in pairs";
  }
  EXPECT_GT(plan.early_stages, 0);
  EXPECT_LE(plan.shared_bytes(), ThinPlan::kSharedBytes);
  EXPECT_LE(plan.clusters(), kH100.clusters[1].at(plan.split - 1));
}

TEST(ThinPlan, EveryPlanCoversItsWeightsAndFitsOneWave) {
  int plans = 0;
  for (const int tokens : {1, 9, 16}) {
    for (const int columns : {16, 272, 4096, 16384}) {
      for (const ThinShape& shape :
           {shape_of(tokens, columns, {{1, 2}}), shape_of(tokens, columns, {{32768, 1}}),
            shape_of(tokens, columns, {{1536, 1}, {2048, 2}, {65, 2}})}) {
        for (int choice = 0; choice < 8 * kMaxSplit; ++choice) {
          const auto plan = make_thin_plan(shape, kH100, 1 + choice / 8, 1 + choice % 8);
          if (!plan) continue;
          ASSERT_NO_FATAL_FAILURE(expect_covers_and_fits(shape, *plan));
          ++plans;
        }
      }
    }
  }
  EXPECT_GT(plans, 500);
}

TEST(ThinPlan, EachOfV4FlashsDecodeProductsIsOneLaunch) {
  for (const int tokens : {1, 16}) {
    EXPECT_TRUE(
        plan_thin(shape_of(tokens, 4096, {{1536, 1}, {2048, 2}, {512, 2}, {64, 2}}), kH100));
    EXPECT_TRUE(plan_thin(shape_of(tokens, 1024, {{32768, 1}, {8192, 1}}), kH100));
    EXPECT_TRUE(plan_thin(shape_of(tokens, 8192, {{4096, 1}}), kH100));
    EXPECT_TRUE(plan_thin(shape_of(tokens, 4096, {{256, 2}, {4096, 1}}), kH100));
  }
}

TEST(ThinPlan, ALimitOfBlocksIsObeyed) {
  ThinShape shape = shape_of(1, 4096, {{1536, 1}});
  shape.max_blocks = 12;
  const auto plan = plan_thin(shape, kH100);
  EXPECT_TRUE(plan && plan->clusters() * plan->split <= 12);
  shape.max_blocks = 5;
  EXPECT_FALSE(plan_thin(shape, kH100));
}

}  // namespace
}  // namespace blockscale::plan
