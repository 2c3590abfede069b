#include <gtest/gtest.h>

#include <cmath>

#include "core/attention/sparse.h"
#include "matrices.h"

namespace blockscale::attention {
namespace {

using namespace blockscale::testing;

constexpr int kHeads = 8;

// One token with a q of zeros, over plain entries of which entry i holds only i.
struct Token {
  Bfloat16s q{kHeads, kEntrySize};
  Bfloat16s entries{4, kEntrySize};
  Bfloat16s out{kHeads, kEntrySize};
  std::vector<std::int32_t> slots = {3, -1, 3, 0, 4};
  std::vector<float> lse = std::vector<float>(kHeads);
  Sparse arguments;
  SparseOut results;

  Token() {
    for (int entry = 0; entry < 4; ++entry) {
      for (int column = 0; column < kEntrySize; ++column)
        store(entries.view(), entry, column, static_cast<float>(entry));
    }
    arguments.token_count = 1;
    arguments.heads = kHeads;
    arguments.q.data = q.view().data;
    arguments.source.plain = read_only(entries.view());
    arguments.source.slots.data = slots.data();
    arguments.source.width = std::ssize(slots);
    results.out.data = out.view().data;
    results.lse = lse.data();
  }

  void attend() const { sparse({}, arguments, results); }
};

TEST(SparseAttention, EvenScoresAverageTheEntriesAndTheSink) {
  Token token;
  token.attend();
  EXPECT_EQ(token.out.last(), 2);
  const std::vector<float> sink(kHeads);
  token.arguments.sink = sink.data();
  token.attend();
  EXPECT_EQ(token.out.last(), 1.5);
  EXPECT_FLOAT_EQ(token.lse.back(), std::log(3.0F));
}

TEST(SparseAttention, ABadArgumentIsNamed) {
  const auto expect_refusal = [](const char* text, const auto& spoil) {
    Token token;
    spoil(token);
    const std::string message = refusal([&] { token.attend(); });
    EXPECT_NE(message.find(text), std::string::npos) << message;
  };
  expect_refusal("heads", [](Token& token) { token.arguments.heads = 12; });
  expect_refusal("q must have strides", [](Token& token) { token.arguments.q.head_stride = 516; });
  expect_refusal("extra_ratio must", [](Token& token) { token.arguments.extra.ratio = 0; });
  expect_refusal("window must", [](Token& token) { token.arguments.source.window = -1; });
  expect_refusal("scale must", [](Token& token) { token.arguments.scale = INFINITY; });
  expect_refusal("extra_slots has no data", [](Token& token) { token.arguments.extra.width = 1; });
  expect_refusal("out or fp8", [](Token& token) { token.results.out = {}; });
  expect_refusal("max_logits must not overlap lse",
                 [](Token& token) { token.results.max_logits = token.results.lse; });
}

}  // namespace
}  // namespace blockscale::attention
