#include "blockscale/linear.h"

#include <vector>

#include "core/gemm/padding.h"
#include "core/scratch.h"
#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale {
namespace {

const char* index_name(const Groups& groups) {
  if (groups.kind == Grouping::kMasked) return "counts";
  return groups.kind == Grouping::kOffsets ? "offsets" : "row_experts";
}

int64_t index_size(const LinearProblem& problem) {
  const Groups& groups = problem.groups;
  if (groups.kind == Grouping::kIndexed) return problem.epilogue.out.rows;
  if (groups.kind == Grouping::kBatched) return 0;
  return int64_t{groups.count} + (groups.kind == Grouping::kOffsets ? 1 : 0);
}

Extent out_extent(const LinearProblem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  return extent(read_only(epilogue.out), {problem.groups.matrices(), {epilogue.out_step}});
}

// Fills in the problem's dimensions.
void check_operands(const Checks& checks, LinearProblem& problem) {
  Groups& groups = problem.groups;
  const Shape x = checks.stack("x", problem.x, {groups.matrices(), problem.x_steps});
  const Shape weight = checks.stack("w", problem.weight, {groups.count, problem.weight_steps});
  checks.require(x.columns == weight.columns, "x must have K = ", weight.columns,
                 " like w, got shape [", x.rows, ", ", x.columns, "]");
  checks.require(weight.columns % 16 == 0, "w must have K a multiple of 16, got shape [",
                 weight.rows, ", ", weight.columns, "]");
  const auto* plain = std::get_if<MatrixView>(&problem.weight);
  checks.require(plain == nullptr || plain->dtype == DType::kBFloat16,
                 "w must be bfloat16, if it is not quantized");
  groups.tokens = static_cast<int>(x.rows);
  problem.rows = weight.rows;
  problem.columns = weight.columns;
}

void check_groups(const Checks& checks, const LinearProblem& problem) {
  const Groups& groups = problem.groups;
  const Steps& steps = problem.x_steps;
  checks.require(groups.is_stacked() || (steps.data | steps.scales | steps.global_scale |
                                         problem.epilogue.out_step) == 0,
                 "x and out must be single matrices, got a step other than 0");
  checks.memory(index_name(groups), groups.index, index_size(problem), sizeof(std::int32_t));
  const int64_t tokens = int64_t{groups.tokens} * groups.matrices();
  const int64_t rows = problem.rows * groups.count;
  checks.require(tokens <= kMaxDimension && rows <= kMaxDimension, "x and w must have at most ",
                 kMaxDimension, " rows in all, got ", tokens, " and ", rows);
}

void check_epilogue(const Checks& checks, const LinearProblem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  const int64_t tokens = problem.groups.tokens;
  const int64_t matrices = problem.groups.matrices();
  checks.output_stack("out", epilogue.out, matrices, epilogue.out_step);
  checks.has_shape("out", epilogue.out, tokens, problem.rows);
  // Kernels number their tiles in 32 bits. No device holds an output of this size.
  constexpr int64_t kLimit = int64_t{1} << 39;
  checks.require(tokens * problem.rows < kLimit / larger<int64_t>(matrices, 1),
                 "out must have under 2^39 elements, got ", matrices, " of shape [", tokens, ", ",
                 problem.rows, "]");
  if (epilogue.bias.data != nullptr) {
    checks.view("bias", epilogue.bias);
    checks.has_shape("bias", epilogue.bias, 1, problem.rows);
  }
  checks.require(is_aligned(epilogue.device_alpha, sizeof(float)),
                 "alpha must be aligned, got address ", epilogue.device_alpha);
}

// A float x is copied if it has to be; everything else is read while `out` is written.
void check_overlaps(const Checks& checks, const Context& context, LinearProblem& problem) {
  const Groups& groups = problem.groups;
  const Extent out = out_extent(problem);
  checks.require(
      !overlaps(out, problem.weight, context.device_type, {groups.count, problem.weight_steps}),
      "out must not overlap w");
  problem.out_overlaps_x =
      overlaps(out, problem.x, context.device_type, {groups.matrices(), problem.x_steps});
  checks.require(std::holds_alternative<MatrixView>(problem.x) || !problem.out_overlaps_x,
                 "out must not overlap a quantized x");
  checks.require(!out.overlaps(extent(problem.epilogue.bias)), "out must not overlap bias");
  checks.require(!out.overlaps(extent(problem.epilogue.device_alpha, 1, sizeof(float))),
                 "out must not overlap alpha");
  checks.require(!out.overlaps(extent(groups.index, index_size(problem), sizeof(std::int32_t))),
                 "out must not overlap ", index_name(groups));
}

void check_norm(const Checks& checks, const InputNorm& norm, const LinearProblem& problem) {
  checks.require(is_finite(norm.eps) && norm.eps >= 0,
                 "norm_eps must be finite and not negative, got ", norm.eps);
  if (norm.weight.data == nullptr) return;
  checks.require(std::holds_alternative<MatrixView>(problem.x), "a quantized x takes no norm");
  checks.view("norm_weight", norm.weight);
  checks.has_shape("norm_weight", norm.weight, 1, problem.columns);
  checks.require(!out_extent(problem).overlaps(extent(norm.weight)),
                 "out must not overlap norm_weight");
}

// Products of one launch run in any order.
void check_apart(const Checks& checks, const Context& context,
                 std::span<const LinearProblem> problems) {
  for (const LinearProblem& problem : problems) {
    const Extent out = out_extent(problem);
    for (const LinearProblem& other : problems) {
      checks.require(!overlaps(out, other.x, context.device_type, {}), "out must not overlap x");
      checks.require(&other == &problem || !out.overlaps(out_extent(other)),
                     "outs must not overlap each other");
      checks.require(!overlaps(out, other.weight, context.device_type, {}),
                     "out must not overlap w");
    }
  }
}

template <class Arguments>
int fp8_columns(const InputView& x, const Arguments& arguments) {
  const auto* packed = std::get_if<PackedView>(&arguments.weight);
  const bool is_fp8 = std::holds_alternative<Fp8View>(arguments.weight);
  const InputFormat plain = is_fp8 ? InputFormat::kFp8 : InputFormat::kBf16;
  const InputFormat format =
      arguments.input_format.value_or(packed != nullptr ? packed->input_format : plain);
  if (format != InputFormat::kFp8 || !std::holds_alternative<MatrixView>(x)) return 0;
  return is_fp8 ? 128 : kCoarseColumns;
}

int64_t expected_tokens(const Groups& groups, int64_t hint) {
  if (groups.kind == Grouping::kBatched) return groups.tokens;
  const int64_t share = ceil_div(int64_t{groups.tokens}, larger(groups.count, 1));
  if (groups.kind == Grouping::kOffsets) return share;
  // Engines leave up to a run of padding for each group.
  if (groups.kind == Grouping::kIndexed && share > kIndexedRun) return share - share % kIndexedRun;
  // Tiles of 128 tokens are not far from the best for any number.
  return smaller<int64_t>(groups.tokens, hint > 0 ? hint : 128);
}

RowScales global_scale(const InputView& x) {
  if (const auto* fp4 = std::get_if<QuantizedView>(&x)) return fp4->global_scale;
  if (const auto* fp8 = std::get_if<Fp8View>(&x)) return fp8->global_scale;
  return {};
}

// `problem` holds the arguments, and this fills in what follows from them. Returns whether there is
// anything to compute.
bool complete(const Checks& checks, const Context& context, LinearProblem& problem,
              int64_t expected_rows = 0) {
  Groups& groups = problem.groups;
  check_operands(checks, problem);
  check_groups(checks, problem);
  check_epilogue(checks, problem);
  if (groups.count > 0) check_overlaps(checks, context, problem);
  if (groups.tokens == 0 || problem.rows == 0) return false;
  if (groups.count == 0 && groups.kind != Grouping::kOffsets) return false;
  groups.expected_tokens = static_cast<int>(expected_tokens(groups, expected_rows));
  problem.epilogue.token_scales = global_scale(problem.x);
  problem.epilogue.token_scale_step = problem.x_steps.global_scale;
  return true;
}

LinearProblem grouped_problem(const Checks& checks, const GroupedArguments& arguments,
                              Grouping kind, const std::int32_t* index) {
  checks.require(arguments.groups >= 0 && arguments.groups <= kMaxDimension,
                 "groups must be from 0 to ", kMaxDimension, ", got ", arguments.groups);
  return {.groups = {.kind = kind, .count = static_cast<int>(arguments.groups), .index = index},
          .x = arguments.x,
          .x_steps = arguments.x_steps,
          .weight = arguments.weight,
          .weight_steps = arguments.weight_steps,
          .epilogue = {.out = arguments.out, .out_step = arguments.out_step},
          .fp8_columns = fp8_columns(arguments.x, arguments)};
}

void multiply_groups(const char* name, const Context& context, const GroupedArguments& arguments,
                     Grouping kind, const std::int32_t* index, int64_t expected_rows = 0) {
  const Checks checks(name, context);
  LinearProblem problem = grouped_problem(checks, arguments, kind, index);
  checks.require(expected_rows >= 0, "expected_rows must not be negative, got ", expected_rows);
  if (complete(checks, context, problem, expected_rows)) dispatch(context, problem);
}

// `problem` is complete. Even without a group, it has padding.
void multiply_padded(const Context& context, const LinearProblem& problem, Zeros zeros) {
  if (problem.groups.tokens == 0 || problem.rows == 0) return;
  if (zeros != Zeros::kNone) return dispatch(context, ZeroPaddedProblem{problem, zeros});
  if (problem.groups.count > 0) dispatch(context, problem);
}

}  // namespace

void linear(const Context& context, const LinearArguments& arguments) {
  const Checks checks("linear", context);
  LinearProblem problem{.x = arguments.x,
                        .weight = arguments.weight,
                        .epilogue = {.out = arguments.out,
                                     .bias = arguments.bias,
                                     .alpha = arguments.alpha,
                                     .device_alpha = arguments.device_alpha},
                        .fp8_columns = fp8_columns(arguments.x, arguments)};
  const bool has_work = complete(checks, context, problem);
  check_norm(checks, arguments.norm, problem);
  if (has_work) dispatch(context, SharedInputProblem{{&problem, 1}, arguments.norm});
}

void multi_linear(const Context& context, const InputView& x, std::span<const Product> products,
                  const InputNorm& norm) {
  const Checks checks("multi_linear", context);
  checks.require(products.size() <= kMaxProducts, "there must be at most ", kMaxProducts,
                 " weights, got ", products.size());
  std::vector<LinearProblem> problems;
  problems.reserve(products.size());
  for (const Product& product : products) {
    const InputView own = product.fp8_x ? *product.fp8_x : x;
    LinearProblem problem{.x = own,
                          .weight = product.weight,
                          .epilogue = {.out = product.out},
                          .fp8_columns = fp8_columns(own, product)};
    if (complete(checks, context, problem)) problems.push_back(problem);
    check_norm(checks, norm, problem);
  }
  check_apart(checks, context, problems);
  if (!problems.empty()) dispatch(context, SharedInputProblem{problems, norm});
}

void batched_linear(const Context& context, const GroupedArguments& arguments) {
  multiply_groups("batched_linear", context, arguments, Grouping::kBatched, nullptr);
}

void masked_linear(const Context& context, const GroupedArguments& arguments,
                   const std::int32_t* counts, int64_t expected_rows) {
  multiply_groups("masked_linear", context, arguments, Grouping::kMasked, counts, expected_rows);
}

void grouped_linear(const Context& context, const GroupedArguments& arguments,
                    const std::int32_t* offsets) {
  multiply_groups("grouped_linear", context, arguments, Grouping::kOffsets, offsets);
}

void indexed_linear(const Context& context, const GroupedArguments& arguments,
                    const std::int32_t* row_groups) {
  indexed_linear(context, arguments, row_groups, Zeros::kNone);
}

void indexed_linear(const Context& context, const GroupedArguments& arguments,
                    const std::int32_t* row_groups, Zeros zeros) {
  const Checks checks("indexed_linear", context);
  LinearProblem problem = grouped_problem(checks, arguments, Grouping::kIndexed, row_groups);
  complete(checks, context, problem);
  multiply_padded(context, problem, zeros);
}

void padded_linear(const Context& context, const GroupedArguments& arguments,
                   const std::int32_t* ends, Zeros zeros) {
  const Checks checks("padded_linear", context);
  LinearProblem problem = grouped_problem(checks, arguments, Grouping::kIndexed, nullptr);
  checks.memory("ends", ends, arguments.groups, sizeof(std::int32_t));
  checks.view("out", arguments.out);
  const auto multiply = [&](void* scratch) {
    auto* index = static_cast<std::int32_t*>(scratch);
    const Groups& groups = problem.groups;
    problem.groups.index = index;
    complete(checks, context, problem);
    if (groups.tokens > 0)
      dispatch(context, MarkRowsProblem{ends, groups.count, groups.tokens, index});
    multiply_padded(context, problem, zeros);
  };
  dispatch(context, ScratchProblem{arguments.out.rows * int64_t{sizeof(std::int32_t)}, multiply});
}

}  // namespace blockscale
