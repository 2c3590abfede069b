// Prepares x and picks the GEMM kernel.
#include "cuda/gemm/sm90/linear.h"

#include <algorithm>
#include <vector>

#include "core/gemm/slab_layout.h"
#include "cuda/gemm/inputs.h"
#include "cuda/gemm/padding.h"
#include "cuda/gemm/slow_path.h"
#include "cuda/gemm/sm80/general.h"
#include "cuda/gemm/sm80/packed.h"
#include "cuda/gemm/sm80/streamed.h"
#include "cuda/gemm/sm90/thin.h"
#include "cuda/gemm/zero_rows.h"
#include "cuda/runtime/scratch.h"
#include "cuda/runtime/tensor_map.h"

namespace blockscale::gpu {
namespace {

// How the kernels get x.
enum class Preparation : uint8_t { kNone, kWiden, kQuantize };

Preparation preparation(const LinearProblem& problem) {
  if (std::holds_alternative<Fp8View>(problem.x)) return Preparation::kNone;
  if (problem.fp8_columns > 0) return Preparation::kQuantize;
  const auto* floats = std::get_if<MatrixView>(&problem.x);
  const bool is_ready =
      floats != nullptr && floats->dtype == DType::kBFloat16 && !problem.out_overlaps_x &&
      ByteStack(*floats, problem.groups.matrices(), problem.x_steps.data).suits_tma();
  return is_ready ? Preparation::kNone : Preparation::kWiden;
}

// The Hopper kernel loads four scales at once if it can.
int64_t scale_stride(const LinearProblem& problem) {
  return round_up(ceil_div(problem.columns, problem.fp8_columns), 4);
}

int64_t scratch_bytes(const LinearProblem& problem) {
  const int64_t rows = int64_t{problem.groups.matrices()} * problem.groups.tokens;
  switch (preparation(problem)) {
    case Preparation::kWiden:
      return rows * problem.columns * 2;
    case Preparation::kQuantize:
      return rows * (problem.columns + scale_stride(problem) * 4);
    default:
      return 0;
  }
}

// A norm needs Preparation::kQuantize, in blocks of 128 columns.
void prepare_x(const Stream& stream, const LinearProblem& problem, const InputNorm& norm,
               uint8_t* scratch, Gemm& gemm) {
  const int64_t tokens = problem.groups.tokens;
  const int64_t columns = problem.columns;
  const int64_t stacked_tokens = problem.groups.is_stacked() ? tokens : 0;
  if (preparation(problem) == Preparation::kWiden) {
    const MutableMatrixView x{scratch, DType::kBFloat16, tokens, columns, columns};
    gemm.x = read_only(x);
    gemm.x_steps = {stacked_tokens * columns};
    if (columns > 0) widen(stream, problem, x);
  } else if (preparation(problem) == Preparation::kQuantize) {
    const int64_t blocks = scale_stride(problem);
    const MutableFp8View x{.rows = tokens,
                           .columns = columns,
                           .codes = scratch,
                           .code_row_stride = columns,
                           .scales = scratch + problem.groups.matrices() * tokens * columns,
                           .scale_row_stride = blocks,
                           .block_columns = problem.fp8_columns};
    gemm.x = read_only(x);
    gemm.x_steps = {stacked_tokens * columns, stacked_tokens * blocks};
    if (columns == 0) return;
    if (norm.weight.data == nullptr) return quantize_input(stream, problem, x);
    normalize_input(stream, std::get<MatrixView>(problem.x), norm, x);
  } else if (const auto* fp8 = std::get_if<Fp8View>(&problem.x)) {
    gemm.x = *fp8;
  } else {
    gemm.x = std::get<MatrixView>(problem.x);
  }
}

void find_row_factors(const PackedView& weight, const Steps& steps, Epilogue& epilogue) {
  epilogue.weight_scales = slab::row_factors(weight);
  epilogue.weight_scale_step = steps.data / int64_t{sizeof(float)};
}

void find_row_factors(const MatrixView& /*weight*/, const Steps& /*steps*/,
                      Epilogue& /*epilogue*/) {}

template <class View>
void find_row_factors(const View& weight, const Steps& steps, Epilogue& epilogue) {
  epilogue.weight_scales = weight.global_scale;
  epilogue.weight_scale_step = steps.global_scale;
}

std::optional<plan::LinearShape> hopper_shape(const Stream& stream, const Options& options,
                                              const Gemm& gemm, bool follows_small_kernel) {
  std::optional<plan::LinearShape> shape =
      uses_hopper_kernels(stream, options) ? sm90::tuned_shape(gemm) : std::nullopt;
  if (!shape) return shape;
  shape->batch_invariant = options.batch_invariant;
  shape->follows_small_kernel = follows_small_kernel;
  shape->max_blocks = options.num_sms < stream.info().sms ? options.num_sms : 0;
  return shape;
}

void multiply(const Stream& stream, const Target& target, Gemm gemm, bool follows_small_kernel) {
  const Options& options = target.options;
  std::optional<plan::LinearShape> shape =
      hopper_shape(stream, options, gemm, follows_small_kernel);
  if (!shape) {
    if (sm80::suits_packed_kernel(gemm)) {
      sm80::packed_linear(stream, options, gemm);
    } else if (sm80::suits_streamed_kernel(gemm)) {
      sm80::streamed_linear(stream, options, gemm);
    } else {
      warn_if_large(target.context, gemm);
      sm80::general_linear(stream, gemm, options.num_sms);
    }
    return;
  }
  const int64_t columns = shape->columns;
  const bool is_in_parts = gemm.needs_parts() && !plan::has_fp8_input(shape->pairing);
  const int64_t part = is_in_parts ? plan::float32_part_columns(columns) : columns;
  const Overlap overlap = gemm.overlap;
  for (int64_t first = 0; first < columns; first += part) {
    gemm.overlap.joins_prior = overlap.joins_prior && first == 0;
    gemm.overlap.leads_next = overlap.leads_next && first + part >= columns;
    shape->columns = smaller(part, columns - first);
    plan::LinearPlan plan = plan::plan_linear(*shape, sm90::device_facts(stream));
    plan.schedule.first_column = static_cast<int>(first);
    sm90::linear(stream, gemm, shape->pairing, plan);
    gemm.epilogue.bias = {};
  }
}

// `gemm` has its x already.
Gemm completed(Gemm gemm, const LinearProblem& problem) {
  gemm.weight = problem.weight;
  gemm.weight_steps = problem.weight_steps;
  gemm.groups = problem.groups;
  gemm.epilogue = problem.epilogue;
  gemm.is_rounded_later = problem.is_rounded_later;
  std::visit(
      [&](const auto& weight) { find_row_factors(weight, problem.weight_steps, gemm.epilogue); },
      problem.weight);
  return gemm;
}

void multiply(const Stream& stream, const Target& target, const LinearProblem& problem,
              const Gemm& gemm) {
  // An FP8 x most likely comes straight from a quantizer.
  multiply(stream, target, completed(gemm, problem),
           preparation(problem) != Preparation::kNone ||
               std::holds_alternative<Fp8View>(problem.x) ||
               problem.groups.kind == Grouping::kOffsets);
}

// Those that want x in the same form share one copy of it, and the forms take turns in `scratch`.
// Products with no such launch between them run side by side: each GEMM kernel lets the next start
// only once its own inputs are final.
void multiply_all(const Stream& stream, const Target& target, std::span<LinearProblem> products,
                  const InputNorm& norm, uint8_t* scratch) {
  const auto form = [](const LinearProblem& product) {
    return std::pair(preparation(product), product.fp8_columns);
  };
  const auto joins = [&](std::size_t i) {
    return i > 0 && i < products.size() &&
           (preparation(products[i]) == Preparation::kNone ||
            form(products[i]) == form(products[i - 1]));
  };
  std::ranges::sort(products, std::greater{}, form);
  Gemm gemm{};
  for (std::size_t i = 0; i < products.size(); ++i) {
    if (i == 0 || form(products[i]) != form(products[i - 1]) ||
        preparation(products[i]) == Preparation::kNone)
      prepare_x(stream, products[i], norm, scratch, gemm);
    gemm.overlap = {joins(i), joins(i + 1)};
    multiply(stream, target, products[i], gemm);
  }
}

void run_alone(const Target& target, const LinearProblem& problem, bool leads_next) {
  const Stream stream(target.context);
  const Scratch scratch(target.context, stream, scratch_bytes(problem));
  Gemm gemm{};
  gemm.x_steps = problem.x_steps;
  gemm.overlap.joins_prior = problem.is_independent && preparation(problem) == Preparation::kNone;
  gemm.overlap.leads_next = leads_next;
  prepare_x(stream, problem, {}, scratch.as<uint8_t>(), gemm);
  if (problem.groups.kind == Grouping::kOffsets && problem.zeroes_unused_rows)
    zero_unused_rows(stream, problem.groups, problem.epilogue.out);
  if (problem.groups.count > 0) multiply(stream, target, problem, gemm);
}

}  // namespace

void run(const Target& target, const LinearProblem& problem) { run_alone(target, problem, false); }

void run(const Target& target, const ZeroPaddedProblem& problem) {
  run_alone(target, problem.product, true);
  zero_padding(Stream(target.context), problem);
}

bool try_combining(const Target& target, const LinearProblem& product, const RoutedTerms& terms) {
  const auto* x = std::get_if<Fp8View>(&product.x);
  if (x == nullptr) return false;
  const Stream stream(target.context);
  Gemm gemm = completed({}, product);
  gemm.x = *x;
  const std::optional<plan::LinearShape> shape = hopper_shape(stream, target.options, gemm, true);
  return shape && sm90::try_combining(stream, gemm, *shape, terms);
}

void run(const Target& target, const SharedInputProblem& problem) {
  const Stream stream(target.context);
  if (uses_hopper_kernels(stream, target.options) && sm90::try_thin_linear(stream, target, problem))
    return;
  std::vector<LinearProblem> products(problem.products.begin(), problem.products.end());
  const int64_t tokens = products.front().groups.tokens;
  const int64_t columns = products.front().columns;
  MutableMatrixView normalized{nullptr, DType::kBFloat16, tokens, columns, columns};
  const bool quantizer_normalizes = std::ranges::all_of(
      products, [](const LinearProblem& product) { return product.fp8_columns == 128; });
  const bool normalizes = problem.has_norm() && !quantizer_normalizes;
  const int64_t normalized_bytes = normalizes ? tokens * columns * 2 : 0;
  int64_t most_bytes = 0;
  for (LinearProblem& product : products) {
    if (normalizes) product.x = read_only(normalized), product.out_overlaps_x = false;
    most_bytes = larger(most_bytes, scratch_bytes(product));
  }
  const Scratch scratch(target.context, stream, normalized_bytes + most_bytes);
  if (normalized_bytes > 0) {
    normalized.data = scratch.as<void>();
    normalize_input(stream, std::get<MatrixView>(problem.products.front().x), problem.norm,
                    normalized);
    for (LinearProblem& product : products) product.x = read_only(normalized);
  }
  multiply_all(stream, target, products, normalizes ? InputNorm{} : problem.norm,
               scratch.as<uint8_t>() + normalized_bytes);
}

}  // namespace blockscale::gpu
