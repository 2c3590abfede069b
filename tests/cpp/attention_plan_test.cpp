#include "plan/attention_plan.h"

#include <gtest/gtest.h>

namespace blockscale::plan {
namespace {

constexpr int kSms = 132;

template <class Visit>
void for_each_shape(Visit visit) {
  for (const int64_t tokens : {1, 3, 64, 500, 8192, 1 << 30}) {
    for (int heads = 8; heads <= 128; heads += 8) {
      for (const int64_t entries : {0, 1, 128, 640, 8320, 1 << 30}) {
        for (const bool has_plain : {false, true})
          visit(AttentionShape{tokens, heads, entries, has_plain});
      }
    }
  }
}

TEST(AttentionPlan, IsOneThatAKernelCanRun) {
  for_each_shape([](const AttentionShape& shape) {
    for (const int sms : {1, 3, kSms}) {
      const AttentionPlan plan = plan_attention(shape, sms, false);
      EXPECT_GE(plan.splits, 1);
      EXPECT_LE(plan.splits, smaller(plan.kernel.most_splits, sms));
      EXPECT_LT(shape.tokens * plan.splits, int64_t{1} << 31);
      EXPECT_TRUE(!shape.has_plain || plan.kernel.heads == kAttention64.heads);
    }
  });
}

TEST(AttentionPlan, IgnoresTokensWidthsAndSmsWhenInvariant) {
  for_each_shape([](const AttentionShape& shape) {
    const AttentionPlan plan = plan_attention(shape, kSms, true);
    const AttentionPlan other = plan_attention({1, shape.heads, 640, shape.has_plain}, 3, true);
    EXPECT_EQ(plan.kernel.heads, other.kernel.heads);
    EXPECT_EQ(plan.splits, other.splits);
  });
}

TEST(AttentionPlan, SplitsOneTokenAndNoPrompt) {
  for (const int heads : {8, 64}) {
    EXPECT_GT(plan_attention({1, heads, 640, false}, kSms, false).splits, 4);
    const AttentionPlan prompt = plan_attention({8192, heads, 640, false}, kSms, false);
    EXPECT_EQ(prompt.splits, 1);
    EXPECT_EQ(prompt.kernel.heads, heads);
  }
}

TEST(AttentionPlan, LeavesNoClusterForASecondWave) {
  EXPECT_EQ(plan_attention({32, 64, 640, false}, kSms, false).splits, 3);
  EXPECT_EQ(plan_attention({64, 8, 640, false}, kSms, false).splits, 2);
}

}  // namespace
}  // namespace blockscale::plan
