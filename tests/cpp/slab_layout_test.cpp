#include "core/slab_layout.h"

#include <gtest/gtest.h>

#include <set>

#include "core/shared_tile.h"
#include "matrices.h"

namespace blockscale::slab {
namespace {

using testing::Quantized;

float rounded(float value) { return bf16_to_float(float_to_bf16(value)); }

// What a GPU thread makes of its share of a unit, with each multiplication rounded to bfloat16.
template <Format kFormat>
void expect_decoded_values(const QuantizedView& weight, const Unit<kFormat>& packed, int64_t slab,
                           int64_t unit, int thread, bool is_wide) {
  for (int i = 0; i < 16; ++i) {
    const int step = i / 8;
    const int reg = i / 2 % 4;
    uint32_t pairs[4];
    spread(packed.codes[thread][step], pairs);
    const uint32_t multipliers = Codec<kFormat>::multipliers(packed.scales[thread / 4], step);
    const float code =
        rounded(bf16_to_float(pairs[reg] >> i % 2 * 16) * (is_wide ? kWidePrescale : 1));
    const float value =
        rounded(code * bf16_to_float(multipliers >> reg % 2 * 16)) * decode_factor(is_wide);
    const auto [row, column] = locate(slab, unit, thread, step, reg);
    const bool exists = row < weight.rows && column < weight.columns;
    ASSERT_EQ(value, exists ? load(weight, row, column + i % 2) : 0) << row << ", " << column;
  }
}

template <Format kFormat>
void expect_exact_packing(Quantized source, bool expect_wide) {
  const QuantizedView weight = read_only(source.view());
  bool is_wide = false;
  const int64_t blocks = block_of(kFormat, weight.columns);
  for (int64_t i = 0; i < weight.rows * blocks; ++i)
    is_wide |= is_wide_block(weight, i / blocks, i % blocks);
  ASSERT_EQ(is_wide, expect_wide);

  const Layout layout(kFormat, weight.rows, weight.columns);
  Quantized unpacked{kFormat, weight.rows, weight.columns};
  for (int64_t index = 0; index < layout.slabs * layout.units; ++index) {
    const int64_t slab = index / layout.units;
    const int64_t unit = index % layout.units;
    Unit<kFormat> packed{};
    for (int thread = 0; thread < kThreads; ++thread)
      pack_thread(weight, slab, unit, thread, is_wide, packed);
    for (int thread = 0; thread < kThreads; ++thread) {
      ASSERT_NO_FATAL_FAILURE(expect_decoded_values(weight, packed, slab, unit, thread, is_wide));
      unpack_thread(packed, slab, unit, thread, is_wide, unpacked.view());
    }
  }
  for (int64_t row = 0; row < weight.rows; ++row) {
    for (int64_t column = 0; column < weight.columns; ++column) {
      ASSERT_EQ(load(read_only(unpacked.view()), row, column), load(weight, row, column));
    }
  }
}

// Random codes under every scale byte from `first` to `last`.
Quantized with_scales(Format format, int64_t columns, int first, int last) {
  Quantized weight = testing::random_weight(format, 301, columns);
  for (std::size_t i = 0; i < weight.scales.size(); ++i)
    weight.scales[i] = first + i % (last - first + 1);
  return weight;
}

TEST(SlabLayout, EveryFiniteNvfp4ScaleDecodesExactly) {
  expect_exact_packing<Format::kNvfp4>(with_scales(Format::kNvfp4, 176, 0, 0x7E), false);
  expect_exact_packing<Format::kNvfp4>(with_scales(Format::kNvfp4, 176, 0x80, 0xFE), false);
}

TEST(SlabLayout, EveryMxfp4ScaleDecodesExactly) {
  expect_exact_packing<Format::kMxfp4>(with_scales(Format::kMxfp4, 160, 9, 135), false);
  expect_exact_packing<Format::kMxfp4>(with_scales(Format::kMxfp4, 160, 0, 135), true);
  expect_exact_packing<Format::kMxfp4>(with_scales(Format::kMxfp4, 160, 9, 136), true);
  expect_exact_packing<Format::kMxfp4>(with_scales(Format::kMxfp4, 160, 0, 252), true);
}

TEST(SlabLayout, ZeroPaddingDoesNotMakeAWeightWide) {
  Quantized weight = with_scales(Format::kMxfp4, 64, 120, 130);
  std::fill_n(weight.codes.begin(), 16, 0x80);
  weight.scales[0] = 0;
  expect_exact_packing<Format::kMxfp4>(weight, false);
}

TEST(SlabLayout, PackingAddsUnderThreePercent) {
  for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
    const int64_t plain = 256 * (128 + block_of(format, 256));
    EXPECT_LT(Layout(format, 256, 256).bytes() * 100, plain * 103);
  }
}

TEST(Swizzle, AColumnOfEightRowsMeetsEveryBankOnce) {
  for (int chunk = 0; chunk < 8; ++chunk) {
    std::set<int> banks;
    for (int row = 0; row < 8; ++row) {
      const int offset = shared_tile::byte_offset(row, chunk * 16);
      EXPECT_EQ(offset / shared_tile::kRowBytes, row);
      banks.insert(offset % shared_tile::kRowBytes);
    }
    EXPECT_EQ(banks.size(), 8U);
  }
}

}  // namespace
}  // namespace blockscale::slab
