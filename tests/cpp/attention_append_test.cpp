// The attention's caches, as a program without PyTorch uses them.
#include "blockscale/attention_append.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "blockscale/attention_cache.h"
#include "core/attention/cache.h"
#include "core/attention/pool.h"

namespace blockscale::attention {
namespace {

MatrixView floats(const std::vector<float>& values, int64_t columns) {
  return {values.data(), DType::kFloat32, std::ssize(values) / columns, columns, columns};
}

// One request of four tokens. Each value is -3, and each position a quarter turn.
struct Example {
  static constexpr int kColumns = state_columns(kShortRatio, kEntrySize);
  std::vector<float> product = std::vector<float>(std::size_t{4} * kColumns, -3);
  std::vector<float> ape = std::vector<float>(std::size_t{2} * kColumns, 1);
  std::vector<float> weight = std::vector<float>(kEntrySize, 2);
  std::vector<float> rope = std::vector<float>(kRotarySize, 0);
  std::vector<float> state = std::vector<float>(std::size_t{4} * kColumns, NAN);
  std::vector<uint8_t> bytes = std::vector<uint8_t>(std::size_t{4} * kEntryBytes, 0xFF);
  MutableCacheView cache{bytes.data(), 1, 4};
  std::int32_t positions[4] = {0, 1, 2, 3};
  std::int32_t zeros[4] = {};

  Example() { std::fill(rope.begin() + kRotaryPairs, rope.end(), 1); }

  Append tokens(int first, int count) {
    const IdView numbers{positions + first, IdType::kInt32, 1};
    const Pooling pooling{.product = floats(product, kColumns),
                          .ape = floats(ape, kColumns / 2),
                          .norm_weight = floats(weight, kEntrySize),
                          .state = {state.data(), 1, 4},
                          .state_table = {zeros, 1, 1, 1},
                          .state_slots = numbers,
                          .slots = numbers};
    return {.token_count = count,
            .tokens = {numbers, zeros},
            .rope = floats(rope, kRotarySize),
            .compressor = Compressor{pooling, cache}};
  }

  std::vector<float> entry(std::int32_t slot) const {
    std::vector<uint16_t> bits(kEntrySize);
    gather_cache({}, read_only(cache), {&slot, IdType::kInt32, 1},
                 {bits.data(), DType::kBFloat16, 1, kEntrySize, kEntrySize});
    std::vector<float> values;
    values.reserve(bits.size());
    for (const uint16_t each : bits) values.push_back(bf16_to_float(each));
    return values;
  }
};

TEST(AttentionAppend, ALaterCallCompletesTheEntry) {
  Example example;
  append({}, example.tokens(0, 3));
  EXPECT_EQ(example.bytes, std::vector<uint8_t>(example.bytes.size(), 0xFF));
  EXPECT_EQ(example.state[0], -3);
  EXPECT_EQ(example.state[Example::kColumns / 2], -2);
  append({}, example.tokens(3, 1));
  std::vector<float> expected(kEntrySize, -2);
  for (int i = kCodes; i < kEntrySize; i += 2) expected[i] = 2;
  EXPECT_EQ(example.entry(3), expected);
}

TEST(AttentionAppend, RefusesTooFewRowsBeforeItWrites) {
  Example example;
  example.product.resize(std::size_t{3} * Example::kColumns);
  EXPECT_THROW(append({}, example.tokens(0, 4)), std::invalid_argument);
  EXPECT_TRUE(std::isnan(example.state[0]));
}

TEST(AttentionCache, GivesBackWhatItCanHold) {
  const Example example;
  std::vector<float> entry(kEntrySize);
  for (int i = 0; i < kEntrySize; ++i) entry[i] = std::ldexp(static_cast<float>(i % 16), i / 64);
  const std::int32_t slot = 2;
  write_cache({}, example.cache, floats(entry, kEntrySize), {&slot, IdType::kInt32, 1});
  EXPECT_EQ(example.entry(slot), entry);
  EXPECT_EQ(example.entry(4), std::vector<float>(kEntrySize, 0));
}

TEST(AttentionCache, TheScaleIsTheFp8QuantizersAroundEveryStep) {
  for (uint32_t step = float_bits(1.75F) & 0x7FFFFF; step < kInfinityBits; step += 1U << 23) {
    for (const uint32_t amax : {step - 1, step, step + 1})
      EXPECT_EQ(entry_scale(amax).value, fp8_block_scale({true, kAmaxFloor}, amax)) << amax;
  }
}

TEST(AttentionPool, RowsWithoutWeightMayComeFirst) {
  Pool pool;
  pool.add({-INFINITY, -INFINITY}, {0, 0});
  Pool later;
  later.add({-1e30F, -1e30F}, {1, 4});
  pool.merge(later);
  EXPECT_EQ(pool.result(), 2.5F);
}

}  // namespace
}  // namespace blockscale::attention
