// The indexer, as a program without PyTorch uses it.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "matrices.h"

namespace blockscale::indexer {
namespace {

using namespace blockscale::testing;

// One row of ones, and three keys of 1, 4 and 2, in the second page of the cache.
struct Example {
  static constexpr int64_t kHeads = 8;
  KeyFormat format;
  std::vector<uint8_t> bytes = std::vector<uint8_t>(int64_t{2} * page_bytes(format), 0xFF);
  MutableCacheView cache{format, bytes.data(), 2, page_bytes(format)};
  std::vector<uint8_t> ones = std::vector<uint8_t>(kHeads * kKeySize, 0x38);
  std::vector<float> weights = std::vector<float>(kHeads, 1.0F / (kHeads * kKeySize));
  std::int32_t length = 3;
  std::int32_t page = 1;

  explicit Example(KeyFormat key_format) : format(key_format) {
    std::vector<float> keys;
    for (const float value : {1.0F, 4.0F, 2.0F}) keys.insert(keys.end(), kKeySize, value);
    const std::int32_t slots[] = {64, 65, 66};
    write_cache({}, cache, {keys.data(), DType::kFloat32, 3, kKeySize, kKeySize},
                {slots, IdType::kInt32, 1});
  }

  Paged paged() const {
    return {{KeyFormat::kFp8,
             {weights.data(), DType::kFloat32, 1, kHeads, kHeads},
             ones.data(),
             kHeads * kKeySize,
             kKeySize},
            read_only(cache),
            &length,
            {&page, 1, 1, 1},
            4};
  }
};

TEST(Indexer, ScoresAndSelectsTheKeysOfACache) {
  for (const KeyFormat format : {KeyFormat::kFp8, KeyFormat::kMxfp4}) {
    const Example example(format);
    std::vector<float> scores(4);
    paged_logits({}, example.paged(), {{scores.data(), DType::kFloat32, 1, 4, 4}});
    EXPECT_EQ(scores, (std::vector<float>{1, 4, 2, -INFINITY}));
    std::vector<std::int32_t> positions(2);
    std::vector<std::int32_t> slots(2);
    paged_select({}, example.paged(), {2, positions.data(), 2, slots.data(), 2});
    EXPECT_EQ(positions, (std::vector<std::int32_t>{1, 2}));
    EXPECT_EQ(slots, (std::vector<std::int32_t>{65, 66}));
  }
}

TEST(Indexer, GivesRaggedTokensTheSlotsOfAnotherCache) {
  constexpr int64_t kTokens = 4;
  constexpr int64_t kHeads = Example::kHeads;
  const Example example(KeyFormat::kFp8);
  const std::vector<uint16_t> ones(kHeads * kKeySize, 0x3F80);
  alignas(16) float rope[64] = {};
  std::fill_n(rope, 32, 1.0F);
  const int64_t positions[kTokens] = {11, 4, 2, 11};
  const std::int32_t requests[kTokens] = {};
  const std::int32_t window_slots[kTokens] = {0, 1, 2, -1};
  const std::int32_t slot_pages[] = {7, 3};
  const Ragged ragged{
      .q = {{example.weights.data(), DType::kFloat32, kTokens, kHeads, 0},
            ones.data(),
            0,
            kKeySize,
            {rope, DType::kFloat32, 1, 64, 64}},
      .tokens = {{positions, IdType::kInt64, 1}, requests, {window_slots, IdType::kInt32, 1}},
      .cache = read_only(example.cache),
      .table = {&example.page, 1, 1, 1},
      .max_len = 1 << 18,
      .slot_table = {slot_pages, 1, 2, 2},
      .page_size = 2};
  std::vector<std::int32_t> slots(2 * kTokens);
  std::vector<std::int32_t> lengths(kTokens);
  select_slots({}, ragged, {2, slots.data(), 2, lengths.data()});
  EXPECT_EQ(slots, (std::vector<std::int32_t>{15, 6, 14, -1, -1, -1, -1, -1}));
  EXPECT_EQ(lengths, (std::vector<std::int32_t>{2, 1, 0, 0}));
}

TEST(Indexer, RefusesAnOutputOfAnotherSize) {
  const Example example(KeyFormat::kFp8);
  std::vector<float> scores(3, 7);
  EXPECT_THROW(paged_logits({}, example.paged(), {{scores.data(), DType::kFloat32, 1, 3, 3}}),
               std::invalid_argument);
  EXPECT_EQ(scores, std::vector<float>(3, 7));
}

}  // namespace
}  // namespace blockscale::indexer
