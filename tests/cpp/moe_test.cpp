// Routing and the expert layer, as a program without PyTorch uses them.
#include <gtest/gtest.h>

#include <algorithm>

#include "matrices.h"

namespace blockscale {
namespace {

using namespace blockscale::testing;

// Two experts whose codes are all 1. On an x of ones, expert e's gates are 32, its ups e + 1, and
// so its results 32 * (e + 1) * kWidth.
struct UnitLayer {
  static constexpr int64_t kHidden = 64;
  static constexpr int64_t kWidth = 32;
  Quantized gate_up{Format::kMxfp4, 4 * kWidth, kHidden};
  Quantized down{Format::kMxfp4, 2 * kHidden, kWidth};
  Floats x{4, kHidden, std::vector<float>(4 * kHidden, 1)};
  Floats out{4, kHidden, std::vector<float>(4 * kHidden, -1)};

  UnitLayer() {
    for (Quantized* weight : {&gate_up, &down}) {
      std::ranges::fill(weight->codes, 0x22);
      std::ranges::fill(weight->scales, 127);
    }
    for (int64_t row = 0; row < gate_up.rows; ++row) {
      const int64_t sum = row % 2 == 0 ? 32 : row / (2 * kWidth) + 1;
      gate_up.global_scales[row] = static_cast<float>(sum) / kHidden;
    }
  }

  static Projection projection(Quantized& both, Activations activations) {
    QuantizedView first = read_only(both.view());
    first.rows /= 2;
    return {first,
            {first.rows * first.code_row_stride, first.rows * first.scale_row_stride, first.rows},
            activations};
  }

  Experts experts(Activations activations = Activations::kBf16) {
    return {2, projection(gate_up, activations), projection(down, activations)};
  }

  std::vector<float> results() const {
    std::vector<float> last(4);
    for (int i = 0; i < 4; ++i) last[i] = std::round(out.values[(i + 1) * kHidden - 1]);
    return last;
  }
};

TEST(Moe, RoutesAndSumsInAWorkspaceOfExactSize) {
  Floats logits{4, 4, {1, 1, 0, 0, 1, 0, 1, 0, 0, 1, 0, 1, 0, 0, 1, 1}};
  Floats weights{4, 2};
  std::vector<std::int32_t> ids(8);
  route({}, {.logits = read_only(logits.view()),
             .top_k = 2,
             .weights = weights.values.data(),
             .ids = ids.data()});
  EXPECT_EQ(ids, (std::vector<std::int32_t>{0, 1, 0, 2, 1, 3, 2, 3}));
  for (const auto format : {Activations::kBf16, Activations::kFp8, Activations::kNvfp4}) {
    UnitLayer layer;
    std::vector<uint8_t> scratch(moe_workspace_bytes(UnitLayer::kHidden, UnitLayer::kWidth, 8));
    moe({}, {.experts = layer.experts(format),
             .x = read_only(layer.x.view()),
             .routing = {read_only(weights.view()), {ids.data(), IdType::kInt32, 2}},
             .out = layer.out.view(),
             .workspace = {scratch.data(), std::ssize(scratch)}});
    EXPECT_EQ(layer.results(), (std::vector<float>{1536, 512, 1024, 0}));
  }
}

TEST(Moe, RoutedTakesTheRoutersResultsAndNoOthers) {
  UnitLayer layer;
  Floats logits{4, 4, {1, 1, 0, 0, 1, 0, 1, 0, 0, 1, 0, 1, 0, 0, 1, 1}};
  Floats weights{4, 2};
  std::vector<std::int32_t> ids(8);
  const RouteArguments router{.logits = read_only(logits.view()),
                              .top_k = 2,
                              .weights = weights.values.data(),
                              .ids = ids.data()};
  MoeArguments arguments{layer.experts(), read_only(layer.x.view()), {}, layer.out.view()};
  routed_moe({}, router, arguments);
  EXPECT_EQ(ids, (std::vector<std::int32_t>{0, 1, 0, 2, 1, 3, 2, 3}));
  EXPECT_EQ(layer.results(), (std::vector<float>{1536, 512, 1024, 0}));
  arguments.routing.weights = read_only(weights.view());
  EXPECT_EQ(
      refusal([&] { routed_moe({}, router, arguments); }),
      "routed_moe: the routing's weights and ids must have no data, since the router gives them");
}

TEST(Moe, GeluOfALargeGateIsTheGate) {
  for (const auto kind : {ActivationKind::kGeGluTanh, ActivationKind::kGeGlu}) {
    UnitLayer layer;
    Floats weights{4, 1, {1, 1, 1, 1}};
    const std::vector<std::int32_t> ids = {0, 1, 1, 2};
    Experts experts = layer.experts();
    experts.activation_kind = kind;
    moe({}, {experts,
             read_only(layer.x.view()),
             {read_only(weights.view()), {ids.data(), IdType::kInt32, 1}},
             layer.out.view()});
    EXPECT_EQ(layer.results(), (std::vector<float>{1024, 2048, 2048, 0}));
  }
}

// Only the first kWidth rows of each expert, whose sums are 32 and -(e + 1) in turn.
TEST(Moe, WithoutAGateEachRowIsAChannelInAnyOrder) {
  for (const auto order : {GateUpOrder::kInterleaved, GateUpOrder::kHalves}) {
    UnitLayer layer;
    Floats weights{4, 1, {1, 1, 1, 1}};
    const std::vector<std::int32_t> ids = {0, 1, 1, 2};
    Experts experts = layer.experts();
    experts.activation_kind = ActivationKind::kRelu2;
    experts.weight_order = order;
    for (int64_t row = 1; row < layer.gate_up.rows; row += 2)
      layer.gate_up.global_scales[row] *= -1;
    std::get<QuantizedView>(experts.gate_up.weight).rows = UnitLayer::kWidth;
    moe({}, {experts,
             read_only(layer.x.view()),
             {read_only(weights.view()), {ids.data(), IdType::kInt32, 1}},
             layer.out.view()});
    EXPECT_EQ(layer.results(), (std::vector<float>{16384, 16384, 16384, 0}));
  }
}

// Without routed rows but for the second token's, and with expert 1 as the shared one.
struct SharedLayer : UnitLayer {
  Floats weights{4, 1, {1, 1, 1, 1}};
  std::vector<std::int32_t> ids = {-1, 0, 2, -1};

  static SharedProjection second(Quantized& both, Activations activations) {
    QuantizedView view = read_only(both.view());
    view.rows /= 2;
    view.codes += view.rows * view.code_row_stride;
    view.scales += view.rows * view.scale_row_stride;
    view.global_scale.data += view.rows;
    return {view, activations};
  }

  MoeArguments arguments(Activations format = Activations::kBf16) {
    return {.experts = experts(),
            .x = read_only(x.view()),
            .routing = {.weights = read_only(weights.view()),
                        .ids = {ids.data(), IdType::kInt32, 1},
                        .scale = 0.5F},
            .out = out.view(),
            .shared = SharedExpert{second(gate_up, format), second(down, format),
                                   GateUpOrder::kInterleaved}};
  }
};

TEST(Moe, EveryTokenTakesTheSharedExpertUnscaled) {
  for (const auto format : {Activations::kBf16, Activations::kFp8, Activations::kNvfp4}) {
    SharedLayer layer;
    std::vector<uint8_t> scratch(
        moe_workspace_bytes(UnitLayer::kHidden, UnitLayer::kWidth, 4, UnitLayer::kWidth), 0xFF);
    MoeArguments arguments = layer.arguments(format);
    arguments.workspace = {scratch.data(), std::ssize(scratch)};
    moe({}, arguments);
    EXPECT_EQ(layer.results(), (std::vector<float>{2048, 2560, 2048, 2048}));
  }
}

TEST(Moe, NamesABadSharedExpertAndWritesNothing) {
  SharedLayer layer;
  const auto refusal_of = [&](const WeightView& gate_up, const WeightView& down) {
    MoeArguments arguments = layer.arguments();
    arguments.shared = SharedExpert{{gate_up}, {down}};
    return refusal([&] { moe({}, arguments); });
  };
  const WeightView gate_up = layer.experts().gate_up.weight;
  const WeightView down = layer.experts().down.weight;
  EXPECT_EQ(refusal_of(down, down),
            "moe: shared gate_up must have H = 64 like the experts, got shape [64, 32]");
  EXPECT_EQ(refusal_of(gate_up, gate_up),
            "moe: shared down must be [H, I'] for a gate_up of [2 I', H] = [64, 64], got [64, 64]");
  EXPECT_EQ(refusal_of(read_only(layer.x.view()), down), "moe: shared gate_up must be quantized");
  EXPECT_EQ(layer.results(), std::vector<float>(4, -1));
}

MaskedMoeArguments masked(UnitLayer& layer, const std::int32_t* counts) {
  MutableMatrixView x = layer.x.view();
  MutableMatrixView out = layer.out.view();
  x.rows = out.rows = 2;
  return {layer.experts(), read_only(x), {2 * UnitLayer::kHidden},
          counts,          out,          2 * UnitLayer::kHidden};
}

TEST(Moe, MaskedWritesOnlyTheCountedRows) {
  UnitLayer layer;
  const std::vector<std::int32_t> counts = {1, 9};
  masked_moe({}, masked(layer, counts.data()));
  EXPECT_EQ(layer.results(), (std::vector<float>{1024, -1, 2048, 2048}));
}

TEST(Moe, NamesABadArgumentAndWritesNothing) {
  UnitLayer layer;
  const std::vector<std::int32_t> counts = {1, 1};
  const auto refusal_after = [&](auto change) {
    MaskedMoeArguments arguments = masked(layer, counts.data());
    change(arguments);
    return refusal([&] { masked_moe({}, arguments); });
  };
  EXPECT_EQ(refusal_after([](auto& each) { each.counts = nullptr; }),
            "masked_moe: counts has no data");
  EXPECT_EQ(refusal_after([](auto& each) { each.experts.activation.limit = 0; }),
            "masked_moe: the activation's limit must be positive, got 0");
  EXPECT_EQ(refusal_after([](auto& each) {
              each.experts.activation = SwiGlu{.limit = 7};
              each.experts.activation_kind = ActivationKind::kGeGlu;
            }),
            "masked_moe: only SwiGLU takes a limit, alpha and up_offset, got 7, 1 and 0");
  EXPECT_EQ(
      refusal_after([](auto& each) { each.experts.activation_kind = ActivationKind::kRelu2; }),
      "masked_moe: down must be [H, I] for a gate_up of [I, H] = [64, 64], got [64, 32]");
  EXPECT_EQ(refusal_after([](auto& each) { each.experts.down = each.experts.gate_up; }),
            "masked_moe: down must be [H, I] for a gate_up of [2 I, H] = [64, 64], got [64, 64]");
  EXPECT_EQ(refusal_after([](auto& each) {
              each.workspace = {each.out.data, 1 << 30};
            }).substr(0, 39),
            "masked_moe: workspace must not overlap ");
  EXPECT_EQ(layer.results(), std::vector<float>(4, -1));
}

}  // namespace
}  // namespace blockscale
