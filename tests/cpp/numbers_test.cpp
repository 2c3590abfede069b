#include "core/numbers.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/quantize/quantizer.h"

namespace blockscale {
namespace {

// Checks each value up to code `last`, each midpoint, and the floats next to the midpoints.
template <class Decode, class Encode>
void expect_nearest_even(uint32_t last, Decode decode, Encode encode) {
  for (uint32_t code = 0; code < last; ++code) {
    const float middle = decode(code) + (decode(code + 1) - decode(code)) / 2;
    ASSERT_EQ(encode(decode(code)), code);
    ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, INFINITY)), code + 1);
  }
}

TEST(Numbers, EveryCastRoundsToNearestWithTiesToEven) {
  expect_nearest_even(
      7, [](auto code) { return e2m1_to_float(code); },
      [](float value) { return magnitude_to_e2m1(value); });
  expect_nearest_even(
      0x7E, [](auto code) { return e4m3_to_float(code); },
      [](float value) { return float_to_e4m3(value); });
  expect_nearest_even(
      0x7BFF, [](auto code) { return fp16_to_float(code); },
      [](float value) { return float_to_fp16(value); });
  expect_nearest_even(
      0x7F7F, [](auto code) { return bf16_to_float(code); },
      [](float value) { return float_to_bf16(value); });
}

TEST(Numbers, CodesHaveTheirStandardValues) {
  const std::array<float, 8> e2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (uint32_t code = 0; code < 8; ++code) {
    EXPECT_EQ(float_bits(e2m1_to_float(code)), float_bits(e2m1[code]));
    EXPECT_EQ(float_bits(e2m1_to_float(code + 8)), float_bits(-e2m1[code]));
  }
  EXPECT_EQ(e4m3_to_float(0x01), 0x1p-9F);
  EXPECT_EQ(e4m3_to_float(0xFE), -448);
  for (int byte = 0; byte < 255; ++byte)
    EXPECT_EQ(e8m0_to_float(byte), std::ldexp(1.0F, byte - 127));
}

TEST(Numbers, NarrowFormatsSaturateAndWideOnesOverflow) {
  for (const float large : {500.0F, 1e7F, 3e38F, INFINITY}) {
    EXPECT_EQ(magnitude_to_e2m1(large), 7U);
    EXPECT_EQ(float_to_e4m3(-large), 0xFE);
  }
  EXPECT_EQ(float_to_fp16(65520), 0x7C00);
  EXPECT_EQ(float_to_bf16(3.4e38F), 0x7F80);
}

TEST(Numbers, AnInputsScaleIsTheQuantizers) {
  for (uint32_t step = 0; step < 1U << 11; ++step) {
    for (const uint32_t amax : {step << 20, (step << 20) + 1, (step << 20) + (1U << 20) - 1}) {
      const InputScale scale = input_scale(amax);
      ASSERT_EQ(float_bits(scale.value), float_bits(fp8_block_scale(kInputRule, amax))) << amax;
      ASSERT_TRUE(amax >= kInfinityBits || scale.value * scale.inverse == 1) << amax;
    }
  }
}

TEST(Numbers, NanSurvivesEveryCast) {
  const float nan = bits_float(0xFFFFFFFF);
  EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(nan))));
  EXPECT_TRUE(std::isnan(fp16_to_float(float_to_fp16(nan))));
  EXPECT_TRUE(std::isnan(e4m3_to_float(float_to_e4m3(nan))));
  EXPECT_TRUE(std::isnan(e8m0_to_float(kE8m0Nan)));
}

}  // namespace
}  // namespace blockscale
