// Matrix products, summed in float32 and rounded once.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

// Floats are converted to the input format; quantized values are used as they are.
using InputView = std::variant<MatrixView, QuantizedView, Fp8View>;

// On a GPU an unpacked FP4 weight is slower. A plain one is bfloat16. K is a multiple of 16.
using WeightView = std::variant<PackedView, QuantizedView, Fp8View, MatrixView>;

// If it has a weight, a float x is first replaced by its RMSNorm, rounded to bfloat16.
struct InputNorm {
  MatrixView weight = {};  // [1, K]
  float eps = 1e-6F;
};

struct LinearArguments {
  InputView x;        // [M, K]
  WeightView weight;  // [N, K]
  // [M, N]. It may overlap a float x, but no other argument.
  MutableMatrixView out;
  // [1, N], or no data.
  MatrixView bias = {};
  float alpha = 1;
  // If set, a further factor, in the memory of the context's device.
  const float* device_alpha = nullptr;
  // By default a packed weight's own, kFp8 for an FP8 weight, and otherwise kBf16.
  std::optional<InputFormat> input_format = std::nullopt;
  InputNorm norm = {};
};

// out = alpha * x @ weight^T + bias
void linear(const Context& context, const LinearArguments& arguments);

struct Product {
  WeightView weight;      // [N, K]
  MutableMatrixView out;  // [M, N]. It overlaps no other argument.
  std::optional<InputFormat> input_format = std::nullopt;
  // x as FP8, if the caller has that already. This weight is then multiplied by it. Not with a
  // norm.
  std::optional<Fp8View> fp8_x = std::nullopt;
};

inline constexpr int kMaxProducts = 8;

// Multiplies one x by up to kMaxProducts weights, as linear() would.
void multi_linear(const Context& context, const InputView& x, std::span<const Product> products,
                  const InputNorm& norm = {});

// A product with one weight for each group of rows. The views describe a stack's first matrix.
struct GroupedArguments {
  std::int64_t groups = 0;
  InputView x;
  Steps x_steps = {};
  WeightView weight;
  Steps weight_steps = {};
  MutableMatrixView out;
  std::int64_t out_step = 0;
  std::optional<InputFormat> input_format = std::nullopt;
};

// In these two, x and out are stacks too. The index arrays below are in the device's memory.
void batched_linear(const Context& context, const GroupedArguments& arguments);

// Writes the first counts[g] rows of each group. `expected_rows` is a hint, or 0.
void masked_linear(const Context& context, const GroupedArguments& arguments,
                   const std::int32_t* counts, std::int64_t expected_rows = 0);

// In these two, x and out are single matrices, with steps of 0. Rows from offsets[g] up to
// offsets[g + 1] use weight g, and all others are set to zero.
void grouped_linear(const Context& context, const GroupedArguments& arguments,
                    const std::int32_t* offsets);

// Each run of 128 rows uses the weight that its first row names. It is skipped if there is none.
void indexed_linear(const Context& context, const GroupedArguments& arguments,
                    const std::int32_t* row_groups);

}  // namespace blockscale
