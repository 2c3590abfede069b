#include "blockscale/linear.h"

#include "core/gemm/linear.h"
#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale {
namespace {

// What all five products share.
struct Product {
  const char* name;
  LinearArguments arguments;
  Grouping kind = Grouping::kBatched;
  int64_t groups = 1;
  Steps x_steps = {};
  Steps weight_steps = {};
  int64_t out_step = 0;
  const char* index_name = "";
  const std::int32_t* index = nullptr;
  int64_t expected_tokens = 0;

  bool is_stacked() const { return Groups{kind}.is_stacked(); }
  int64_t matrices() const { return is_stacked() ? groups : 1; }
  Extent out_extent() const { return extent(read_only(arguments.out), {matrices(), {out_step}}); }

  int64_t index_size() const {
    if (kind == Grouping::kIndexed) return arguments.out.rows;
    return kind == Grouping::kBatched ? 0 : groups + (kind == Grouping::kOffsets ? 1 : 0);
  }
};

void check_out(const Checks& checks, const Product& product, Shape x, Shape weight) {
  const int64_t tokens = x.rows;
  const int64_t rows = weight.rows;
  const MutableMatrixView& out = product.arguments.out;
  const int64_t matrices = product.matrices();
  checks.output_stack("out", out, matrices, product.out_step);
  checks.has_shape("out", out, x.rows, weight.rows);
  // Kernels number their tiles in 32 bits. No device holds an output of this size.
  constexpr int64_t kLimit = int64_t{1} << 39;
  checks.require(tokens * rows < kLimit / larger<int64_t>(matrices, 1),
                 "out must have under 2^39 elements, got ", matrices, " of shape [", tokens, ", ",
                 rows, "]");
}

void check_groups(const Checks& checks, const Product& product, Shape x, Shape weight) {
  const Steps& steps = product.x_steps;
  checks.require(product.is_stacked() ||
                     (steps.data | steps.scales | steps.global_scale | product.out_step) == 0,
                 "x and out must be single matrices, got a step other than 0");
  checks.memory(product.index_name, product.index, product.index_size(), sizeof(std::int32_t));
  checks.require(product.expected_tokens >= 0, "expected_rows must not be negative, got ",
                 product.expected_tokens);
  const int64_t tokens = x.rows * product.matrices();
  const int64_t rows = weight.rows * product.groups;
  checks.require(tokens <= kMaxDimension && rows <= kMaxDimension, "x and w must have at most ",
                 kMaxDimension, " rows in all, got ", tokens, " and ", rows);
}

// A float x is copied if it has to be; everything else is read while `out` is written.
void check_overlaps(const Checks& checks, const Context& context, const Product& product) {
  const LinearArguments& arguments = product.arguments;
  const Extent out = product.out_extent();
  const Stacking weights{product.groups, product.weight_steps};
  const Stacking inputs{product.matrices(), product.x_steps};
  checks.require(!overlaps(out, arguments.weight, context.device_type, weights),
                 "out must not overlap w");
  checks.require(std::holds_alternative<MatrixView>(arguments.x) ||
                     !overlaps(out, arguments.x, context.device_type, inputs),
                 "out must not overlap a quantized x");
  checks.require(!out.overlaps(extent(arguments.bias)), "out must not overlap bias");
  checks.require(!out.overlaps(extent(arguments.device_alpha, 1, sizeof(float))),
                 "out must not overlap alpha");
  checks.require(!out.overlaps(extent(product.index, product.index_size(), sizeof(std::int32_t))),
                 "out must not overlap ", product.index_name);
}

int fp8_columns(const LinearArguments& arguments) {
  const auto* packed = std::get_if<PackedView>(&arguments.weight);
  const bool is_fp8 = std::holds_alternative<Fp8View>(arguments.weight);
  const InputFormat plain = is_fp8 ? InputFormat::kFp8 : InputFormat::kBf16;
  const InputFormat format =
      arguments.input_format.value_or(packed != nullptr ? packed->input_format : plain);
  if (format != InputFormat::kFp8 || !std::holds_alternative<MatrixView>(arguments.x)) return 0;
  return is_fp8 ? 128 : kCoarseColumns;
}

int64_t expected_tokens(const Product& product, int64_t tokens) {
  if (product.kind == Grouping::kBatched) return tokens;
  const int64_t share = ceil_div(tokens, larger<int64_t>(product.groups, 1));
  if (product.kind == Grouping::kOffsets) return share;
  // Engines leave up to a run of padding for each group.
  if (product.kind == Grouping::kIndexed && share > kIndexedRun) return share - share % kIndexedRun;
  // Tiles of 128 tokens are not far from the best for any number.
  return smaller<int64_t>(tokens, product.expected_tokens > 0 ? product.expected_tokens : 128);
}

RowScales global_scale(const InputView& x) {
  if (const auto* fp4 = std::get_if<QuantizedView>(&x)) return fp4->global_scale;
  if (const auto* fp8 = std::get_if<Fp8View>(&x)) return fp8->global_scale;
  return {};
}

LinearProblem make_problem(const Product& product, Shape x, Shape weight) {
  const LinearArguments& arguments = product.arguments;
  const auto* floats = std::get_if<MatrixView>(&arguments.x);
  return {
      .groups = {product.kind, static_cast<int>(product.groups), static_cast<int>(x.rows),
                 product.index, static_cast<int>(expected_tokens(product, x.rows))},
      .rows = weight.rows,
      .columns = x.columns,
      .x = arguments.x,
      .x_steps = product.x_steps,
      .weight = arguments.weight,
      .weight_steps = product.weight_steps,
      .epilogue = {.out = arguments.out,
                   .bias = arguments.bias,
                   .weight_scales = {},
                   .token_scales = global_scale(arguments.x),
                   .alpha = arguments.alpha,
                   .device_alpha = arguments.device_alpha,
                   .out_step = product.out_step,
                   .token_scale_step = product.x_steps.global_scale},
      .fp8_columns = fp8_columns(arguments),
      .out_overlaps_x =
          floats != nullptr &&
          extent(*floats, {product.matrices(), product.x_steps}).overlaps(product.out_extent())};
}

void check_and_dispatch(const Context& context, const Product& product) {
  const Checks checks(product.name, context);
  const LinearArguments& arguments = product.arguments;
  checks.require(product.groups >= 0 && product.groups <= kMaxDimension,
                 "groups must be from 0 to ", kMaxDimension, ", got ", product.groups);
  const Shape x = checks.stack("x", arguments.x, {product.matrices(), product.x_steps});
  const Shape weight = checks.stack("w", arguments.weight, {product.groups, product.weight_steps});
  checks.require(x.columns == weight.columns, "x must have K = ", weight.columns,
                 " like w, got shape [", x.rows, ", ", x.columns, "]");
  checks.require(weight.columns % 16 == 0, "w must have K a multiple of 16, got shape [",
                 weight.rows, ", ", weight.columns, "]");
  check_groups(checks, product, x, weight);
  check_out(checks, product, x, weight);
  if (arguments.bias.data != nullptr) {
    checks.view("bias", arguments.bias);
    checks.has_shape("bias", arguments.bias, 1, weight.rows);
  }
  checks.require(is_aligned(arguments.device_alpha, sizeof(float)),
                 "alpha must be aligned, got address ", arguments.device_alpha);
  if (product.groups > 0) check_overlaps(checks, context, product);
  if (x.rows == 0 || weight.rows == 0) return;
  if (product.groups == 0 && product.kind != Grouping::kOffsets) return;
  dispatch(context, make_problem(product, x, weight));
}

Product grouped(const char* name, const GroupedArguments& arguments, Grouping kind,
                const char* index_name = "", const std::int32_t* index = nullptr) {
  return {name,
          {.x = arguments.x,
           .weight = arguments.weight,
           .out = arguments.out,
           .input_format = arguments.input_format},
          kind,
          arguments.groups,
          arguments.x_steps,
          arguments.weight_steps,
          arguments.out_step,
          index_name,
          index};
}

}  // namespace

void linear(const Context& context, const LinearArguments& arguments) {
  check_and_dispatch(context, {"linear", arguments});
}

void batched_linear(const Context& context, const GroupedArguments& arguments) {
  check_and_dispatch(context, grouped("batched_linear", arguments, Grouping::kBatched));
}

void masked_linear(const Context& context, const GroupedArguments& arguments,
                   const std::int32_t* counts, int64_t expected_rows) {
  Product product = grouped("masked_linear", arguments, Grouping::kMasked, "counts", counts);
  product.expected_tokens = expected_rows;
  check_and_dispatch(context, product);
}

void grouped_linear(const Context& context, const GroupedArguments& arguments,
                    const std::int32_t* offsets) {
  check_and_dispatch(context,
                     grouped("grouped_linear", arguments, Grouping::kOffsets, "offsets", offsets));
}

void indexed_linear(const Context& context, const GroupedArguments& arguments,
                    const std::int32_t* row_groups) {
  check_and_dispatch(
      context, grouped("indexed_linear", arguments, Grouping::kIndexed, "row_experts", row_groups));
}

}  // namespace blockscale
