#include <gtest/gtest.h>

#include <set>

#include "core/gemm/slab_e4m3.h"
#include "core/shared_tile.h"
#include "matrices.h"

namespace blockscale::slab {
namespace {

using testing::Quantized;

float rounded(float value) { return bf16_to_float(float_to_bf16(value)); }

void expect_same_values(const QuantizedView& got, const QuantizedView& expected) {
  for (int64_t row = 0; row < expected.rows; ++row) {
    for (int64_t column = 0; column < expected.columns; ++column)
      ASSERT_EQ(load(got, row, column), load(expected, row, column));
  }
}

// What a GPU thread makes of its share of a unit, with each multiplication rounded to bfloat16.
template <Format kFormat>
void expect_decoded_values(const QuantizedView& weight, const Unit<kFormat>& packed, int64_t slab,
                           int64_t unit, int thread, bool is_extreme) {
  for (int i = 0; i < 16; ++i) {
    const int step = i / 8;
    const int reg = i / 2 % 4;
    uint32_t pairs[4];
    spread(packed.codes[thread][step], pairs);
    const uint32_t multipliers = Codec<kFormat>::multipliers(packed.scales[thread / 4], step);
    const float code =
        rounded(bf16_to_float(pairs[reg] >> i % 2 * 16) * (is_extreme ? kExtremePrescale : 1));
    const float value =
        rounded(code * bf16_to_float(multipliers >> reg % 2 * 16)) * decode_factor(is_extreme);
    const auto [row, column] = locate(slab, unit, thread, step, reg);
    const bool exists = row < weight.rows && column < weight.columns;
    ASSERT_EQ(value, exists ? load(weight, row, column + i % 2) : 0) << row << ", " << column;
  }
}

template <Format kFormat>
void expect_exact_packing(Quantized source, bool expect_extreme) {
  const QuantizedView weight = read_only(source.view());
  bool is_extreme = false;
  const int64_t blocks = block_of(kFormat, weight.columns);
  for (int64_t i = 0; i < weight.rows * blocks; ++i)
    is_extreme |= is_extreme_block(weight, i / blocks, i % blocks);
  ASSERT_EQ(is_extreme, expect_extreme);

  const Layout layout(PackedView{kFormat, weight.rows, weight.columns});
  Quantized unpacked{kFormat, weight.rows, weight.columns};
  for (int64_t index = 0; index < layout.slabs * layout.units; ++index) {
    const int64_t slab = index / layout.units;
    const int64_t unit = index % layout.units;
    Unit<kFormat> packed{};
    for (int thread = 0; thread < kThreads; ++thread)
      pack_thread(weight, slab, unit, thread, is_extreme, packed);
    for (int thread = 0; thread < kThreads; ++thread) {
      ASSERT_NO_FATAL_FAILURE(
          expect_decoded_values(weight, packed, slab, unit, thread, is_extreme));
      unpack_thread(packed, slab, unit, thread, is_extreme, unpacked.view());
    }
  }
  expect_same_values(read_only(unpacked.view()), weight);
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

TEST(SlabLayout, ZeroPaddingDoesNotMakeAWeightExtreme) {
  Quantized weight = with_scales(Format::kMxfp4, 64, 120, 130);
  std::fill_n(weight.codes.begin(), 16, 0x80);
  weight.scales[0] = 0;
  expect_exact_packing<Format::kMxfp4>(weight, false);
}

void expect_decoded_e4m3(const QuantizedView& weight, const E4m3Unit& packed, int64_t slab,
                         int64_t unit, int thread, bool is_extreme) {
  uint32_t a[4];
  e4m3::decode(packed.codes[thread][0], packed.codes[thread][1], packed.scales[thread / 4],
               is_extreme, a);
  for (int i = 0; i < 16; ++i) {
    const int reg = i / 4;
    const int64_t row = slab * kRows + (thread / 4 * 2 + reg % 2);
    const int64_t column = unit * kUnitK + (reg / 2 * 16 + thread % 4 * 4 + i % 4);
    const float code = e4m3_to_float(static_cast<uint8_t>(a[reg] >> i % 4 * 8));
    if (row >= weight.rows) {
      ASSERT_EQ(code, 0);
    } else {
      ASSERT_EQ(code * row_range(weight, row).power(), load(weight, row, column))
          << row << ", " << column;
    }
  }
}

void expect_exact_e4m3(Quantized source, bool expect_extreme) {
  const QuantizedView weight = read_only(source.view());
  std::vector<uint8_t> tops;
  bool is_extreme = false;
  for (int64_t row = 0; row < weight.rows; ++row) {
    ASSERT_TRUE(fits_e4m3(weight, row));
    tops.push_back(row_range(weight, row).top);
    is_extreme |= e4m3::is_extreme_row(row_range(weight, row));
  }
  ASSERT_EQ(is_extreme, expect_extreme);
  const Layout layout(PackedView{Format::kMxfp4, weight.rows, weight.columns});
  Quantized unpacked{Format::kMxfp4, weight.rows, weight.columns};
  for (int64_t index = 0; index < layout.slabs * layout.units; ++index) {
    const int64_t slab = index / layout.units;
    const int64_t unit = index % layout.units;
    E4m3Unit packed{};
    for (int thread = 0; thread < kThreads; ++thread)
      e4m3::pack_thread(weight, tops.data(), slab, unit, thread, packed);
    for (int thread = 0; thread < kThreads; ++thread) {
      ASSERT_NO_FATAL_FAILURE(expect_decoded_e4m3(weight, packed, slab, unit, thread, is_extreme));
      e4m3::unpack_thread(packed, tops.data(), slab, unit, thread, unpacked.view());
    }
  }
  EXPECT_EQ(unpacked.codes, source.codes);
  expect_same_values(read_only(unpacked.view()), weight);
}

TEST(SlabLayout, EveryLevelDecodesExactlyToE4m3) {
  for (const int first : {0, 120, 238}) {
    expect_exact_e4m3(with_scales(Format::kMxfp4, 512, first, first + 11), false);
    expect_exact_e4m3(with_scales(Format::kMxfp4, 512, first, first + 12), true);
    expect_exact_e4m3(with_scales(Format::kMxfp4, 512, first, first + 14), true);
  }
  Quantized too_extreme = with_scales(Format::kMxfp4, 512, 120, 135);
  EXPECT_FALSE(fits_e4m3(read_only(too_extreme.view()), 0));
}

TEST(SlabLayout, BlocksOfZerosMayHaveAnyScaleInE4m3) {
  Quantized weight = with_scales(Format::kMxfp4, 96, 120, 130);
  std::fill_n(weight.codes.begin(), 48 + 32, 0x80);
  weight.scales[0] = weight.scales[3] = 0;
  weight.scales[1] = weight.scales[4] = 252;
  expect_exact_e4m3(weight, false);
}

TEST(SlabLayout, BothKindsOfUnitLeaveRoomForTheRest) {
  for (const int64_t columns : {0, 32, 64, 96, 4096}) {
    const Layout layout(PackedView{Format::kMxfp4, 65, columns, nullptr, InputFormat::kFp8});
    EXPECT_GE(layout.bytes - layout.factor_offset(), 128 * 5 + int64_t{sizeof(Footer)});
    EXPECT_EQ(layout.bytes, Layout(PackedView{Format::kMxfp4, 65, columns}).bytes);
    EXPECT_EQ(layout.bytes % 16, 0);
  }
}

TEST(SlabLayout, PackingAddsUnderThreePercent) {
  for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
    const int64_t plain = 256 * (128 + block_of(format, 256));
    EXPECT_LT(Layout(PackedView{format, 256, 256}).bytes * 100, plain * 103);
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
