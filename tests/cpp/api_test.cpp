// The C++ API as a program without PyTorch uses it.
#include <gtest/gtest.h>

#include <algorithm>

#include "matrices.h"

namespace blockscale {
namespace {

using namespace blockscale::testing;

TEST(Api, QuantizePackAndMultiply) {
  Floats ones{5, 64, std::vector<float>(320, 1)};
  Quantized weight{Format::kNvfp4, 5, 64};
  quantize_nvfp4({}, read_only(ones.view()), weight.view(), GlobalScale::kRow, 6 * 256);
  Packed packed(weight);
  pack({}, read_only(weight.view()), packed.view);
  Floats bias{1, 5, {0, 1, 2, 3, 4}};
  Floats out{5, 5};
  linear({}, {.x = read_only(ones.view()),
              .weight = read_only(packed.view),
              .out = out.view(),
              .bias = read_only(bias.view()),
              .alpha = 0.5F});
  for (int i = 0; i < 25; ++i) EXPECT_FLOAT_EQ(out.values[i], 32 + i % 5);
}

TEST(Api, WeightsOfBothTypesShareANormalizedInput) {
  Floats x{2, 48, std::vector<float>(96, 3)};
  Floats gain{1, 48, std::vector<float>(48, 2)};
  Bfloat16s plain{3, 48, std::vector<uint16_t>(144, float_to_bf16(0.5F))};
  Fp8 fp8 = random_fp8(5, 48, 128);
  Floats plain_out{2, 3};
  Floats fp8_out{2, 5};
  const Product products[] = {{read_only(plain.view()), plain_out.view()},
                              {read_only(fp8.view()), fp8_out.view()}};
  multi_linear({}, read_only(x.view()), products, {read_only(gain.view())});
  EXPECT_EQ(plain_out.values, std::vector<float>(6, 48));
  EXPECT_EQ(fp8_out.values, product({2, 48, std::vector<float>(96, 2)}, read_only(fp8.view())));
}

TEST(Api, AFormatThatDoesNotExistIsRefused) {
  EXPECT_THROW(packed_bytes(DeviceType::kCpu, Format{kFormatCount}, 64, 64), std::invalid_argument);
}

// Three groups of two tokens, or six tokens in all. Weight g is FP8 and holds only g + 1.
struct Stacks {
  static constexpr int64_t kRows = 5;
  static constexpr int64_t kColumns = 48;
  Floats x{6, kColumns, std::vector<float>(6 * kColumns, 1)};
  Floats out{6, kRows, std::vector<float>(6 * kRows, -1)};
  std::vector<uint8_t> codes = std::vector<uint8_t>(3 * kRows * kColumns, 0x38);
  std::vector<float> scales = {1, 2, 3};

  GroupedArguments flat() {
    return {.groups = 3,
            .x = read_only(x.view()),
            .weight = Fp8View{kRows, kColumns, codes.data(), kColumns, scales.data(), 1, 1,
                              ScaleType::kFloat32, 128},
            .weight_steps = {kRows * kColumns, 1},
            .out = out.view()};
  }

  GroupedArguments stacked() {
    GroupedArguments arguments = flat();
    std::get<MatrixView>(arguments.x).rows = arguments.out.rows = 2;
    arguments.x_steps = {2 * kColumns};
    arguments.out_step = 2 * kRows;
    return arguments;
  }

  std::vector<float> last_column() const {
    std::vector<float> values;
    for (int64_t token = 1; token <= out.rows; ++token)
      values.push_back(out.values[token * kRows - 1]);
    return values;
  }
};

TEST(Api, EachGroupMeetsItsWeight) {
  Stacks stacks;
  masked_linear({}, stacks.stacked(), std::vector{1, 0, 9}.data());
  EXPECT_EQ(stacks.last_column(), (std::vector<float>{48, -1, -1, -1, 144, 144}));
  batched_linear({}, stacks.stacked());
  EXPECT_EQ(stacks.last_column(), (std::vector<float>{48, 48, 96, 96, 144, 144}));
  grouped_linear({}, stacks.flat(), std::vector{1, 2, 0, 5}.data());
  EXPECT_EQ(stacks.last_column(), (std::vector<float>{0, 48, 144, 144, 144, 0}));
  indexed_linear({}, stacks.flat(), std::vector<int>(6, 1).data());
  EXPECT_EQ(stacks.last_column(), std::vector<float>(6, 96));
}

TEST(Api, BadStacksAreRefused) {
  Stacks stacks;
  EXPECT_EQ(refusal([&] { masked_linear({}, stacks.stacked(), nullptr); }),
            "masked_linear: counts has no data");
  EXPECT_EQ(refusal([&] { grouped_linear({}, stacks.stacked(), std::vector<int>(4).data()); }),
            "grouped_linear: x and out must be single matrices, got a step other than 0");
  GroupedArguments arguments = stacks.stacked();
  arguments.weight_steps.scales = -1;
  EXPECT_EQ(refusal([&] { batched_linear({}, arguments); }),
            "batched_linear: w must not have a negative step, got -1");
  arguments.groups = -1;
  EXPECT_EQ(refusal([&] { batched_linear({}, arguments); }),
            "batched_linear: groups must be from 0 to 1073741824, got -1");
  EXPECT_EQ(stacks.last_column(), std::vector<float>(6, -1));
}

TEST(Api, NormalizeToRaggedFp8AndBack) {
  Floats x{3, 131, std::vector<float>(393, 1)};
  Floats residual = x;
  std::vector<uint8_t> codes(393);
  std::vector<float> scales(6);
  std::vector<float> inv_rms(3);
  const MutableFp8View fp8{3, 131, codes.data(), 131, scales.data(), 2};
  rmsnorm_quantize_fp8({}, read_only(x.view()),
                       {.eps = 0, .residual = residual.view(), .inv_rms = inv_rms.data()}, fp8,
                       {.pow2_scales = true});
  EXPECT_EQ(residual.values, std::vector<float>(393, 2));
  EXPECT_EQ(inv_rms, std::vector<float>(3, 0.5));
  std::vector<double> values(393);
  dequantize({}, read_only(fp8), values.data());
  EXPECT_EQ(values, std::vector<double>(393, 1));
}

TEST(Api, StackedMatricesHaveTheirOwnBlocks) {
  Floats x = random_integers(2 * 33, 40);
  std::vector<uint8_t> codes(x.values.size());
  std::vector<float> scales(8);
  const MutableFp8View fp8{.rows = 66,
                           .columns = 40,
                           .codes = codes.data(),
                           .code_row_stride = 40,
                           .scales = scales.data(),
                           .scale_row_stride = 2,
                           .block_rows = 32,
                           .block_columns = 32,
                           .matrices = 2};
  quantize_fp8({}, read_only(x.view()), fp8, {.pow2_scales = true});
  Floats back{66, 40};
  dequantize({}, read_only(fp8), back.view());
  EXPECT_EQ(back.values, x.values);
}

TEST(Api, AnExpertsScalesComeBackFromItsTiles) {
  const Quantized source = random_weight(Format::kNvfp4, 133, 80);
  const std::vector<std::int32_t> offsets = {0, 4, 4, 133};
  std::vector<uint8_t> swizzled(swizzled_rows(133, 3) * swizzled_columns(5), 0x7F);
  swizzle_scales({}, {source.scales.data(), 133, 5, 5}, offsets.data(), 3, swizzled.data());
  std::vector<uint8_t> last(129 * 5);
  unswizzle_scales({}, &swizzled[128 * 8], {last.data(), 129, 5, 5});
  EXPECT_EQ(last, std::vector<uint8_t>(source.scales.begin() + 4 * 5, source.scales.end()));
  EXPECT_EQ(std::ssize(swizzled) - std::ranges::count(swizzled, 0), 133 * 5);
}

TEST(Api, UnpackInvertsPack) {
  for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
    Quantized weight = random_weight(format, 7, 96);
    Packed packed(weight);
    pack({}, read_only(weight.view()), packed.view);
    Quantized unpacked{format, 7, 96};
    unpack({}, read_only(packed.view), unpacked.view());
    EXPECT_EQ(unpacked.codes, weight.codes);
    EXPECT_EQ(unpacked.scales, weight.scales);
    EXPECT_EQ(unpacked.global_scales, weight.global_scales);
  }
}

TEST(Api, ARefusedWeightLeavesThePackedOneAlone) {
  Quantized weight = random_weight(Format::kNvfp4, 7, 96);
  weight.scales[6 * 3 + 2] = 0xFF;
  Packed packed(weight);
  const std::vector<uint8_t> before = packed.bytes;
  EXPECT_EQ(refusal([&] { pack({}, read_only(weight.view()), packed.view); }),
            "pack: scales must be finite, got NaN in row 3, block 2");
  EXPECT_EQ(packed.bytes, before);
}

TEST(Api, LinearNamesWhatIsWrong) {
  Floats x{8, 32};
  Floats out{8, 4};
  Quantized weight = random_weight(Format::kMxfp4, 4, 32);
  const auto changed = [&](auto change) {
    LinearArguments arguments{read_only(x.view()), read_only(weight.view()), out.view()};
    change(arguments);
    return refusal([&] { linear({}, arguments); });
  };
  EXPECT_EQ(changed([](auto&) {}), "accepted");
  EXPECT_EQ(changed([](auto& a) { std::get<MatrixView>(a.x).columns = 16; }),
            "linear: x must have K = 32 like w, got shape [8, 16]");
  EXPECT_EQ(changed([](auto& a) { a.out.rows = 7; }),
            "linear: out must have shape [8, 4], got [7, 4]");
  EXPECT_EQ(changed([](auto& a) { a.out.data = nullptr; }), "linear: out has no data");
  EXPECT_EQ(changed([](auto& a) { a.out.row_stride = 3; }),
            "linear: out must not have overlapping rows, got a stride of 3 for 4 columns");
  EXPECT_EQ(changed([](auto& a) {
              a.bias = {a.out.data, DType::kFloat32, 1, 4, 0};
            }),
            "linear: out must not overlap bias");
}

TEST(Api, QuantizersRefuseOutputsThatDoNotFit) {
  Floats x{2, 32};
  Quantized out{Format::kNvfp4, 2, 32};
  EXPECT_EQ(refusal([&] { quantize_nvfp4({}, read_only(x.view()), out.view()); }),
            "quantize_nvfp4: out must have room for one global scale, with stride 0");
  MutableQuantizedView view = out.view();
  view.scale_row_stride = 1;
  EXPECT_EQ(
      refusal([&] { quantize_nvfp4({}, read_only(x.view()), view, GlobalScale::kRow); }),
      "quantize_nvfp4: out must not have overlapping scales, got strides [1, 1] for shape [2, 2]");
  view.global_scale = {};
  EXPECT_EQ(refusal([&] { quantize_mxfp4({}, read_only(x.view()), view); }),
            "quantize_mxfp4: out must be mxfp4, got nvfp4");
}

}  // namespace
}  // namespace blockscale
