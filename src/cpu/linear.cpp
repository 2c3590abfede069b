// The CPU's matrix product. x is copied once, in the order that the kernel wants. Threads then take
// tasks of a few dozen weight rows, and never hold more of the weight decoded than one small panel.
#include <cstring>
#include <memory>
#include <new>

#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/layout.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

constexpr std::align_val_t kCacheLine{64};

struct FreeAligned {
  void operator()(float* values) const { operator delete[](values, kCacheLine); }
};
using Floats = std::unique_ptr<float[], FreeAligned>;

float activation(const QuantizedView& x, int64_t token, int64_t column) {
  return load(x, token, column);
}

float activation(const MatrixView& x, int64_t token, int64_t column) {
  const float value = load(x, token, column);
  return x.dtype == DType::kBFloat16 ? value : bf16_to_float(float_to_bf16(value));
}

// How many floats' places that many columns of one token take.
int64_t places(const Multiplier& kernel, int64_t columns) {
  return kernel.x_in_pairs ? columns / 2 : columns;
}

// One token's run, with zeros as padding.
template <class View>
void arrange_run(const Multiplier& kernel, const View x, int64_t token, int64_t first_column,
                 float* out) {
  uint32_t bits[kRun] = {};
  const int64_t count = token < x.rows ? smaller<int64_t>(kRun, x.columns - first_column) : 0;
  for (int64_t i = 0; i < count; ++i) bits[i] = float_bits(activation(x, token, first_column + i));
  const uint8_t* order = kernel.column_order;
  for (int64_t i = 0; i < places(kernel, kRun); ++i) {
    const uint32_t word =
        kernel.x_in_pairs ? bits[order[2 * i]] >> 16 | bits[order[2 * i + 1]] : bits[order[i]];
    std::memcpy(&out[i * kernel.group_tokens], &word, sizeof word);
  }
}

template <class View>
Floats arrange(const Context& context, const Multiplier& kernel, const View& x) {
  const int64_t runs = ceil_div(x.columns, kRun);
  const int64_t pieces = ceil_div(x.rows, kernel.group_tokens) * runs;
  const int64_t piece_size = places(kernel, kRun) * kernel.group_tokens;
  Floats arranged(
      static_cast<float*>(operator new[](pieces* piece_size * sizeof(float), kCacheLine)));
  parallel_for(context, pieces, row_grain(piece_size), [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      for (int t = 0; t < kernel.group_tokens; ++t) {
        arrange_run(kernel, x, piece / runs * kernel.group_tokens + t, piece % runs * kRun,
                    &arranged[piece * piece_size + t]);
      }
    }
  });
  return arranged;
}

}  // namespace

void linear(const Context& context, const Options& options, const LinearProblem& problem) {
  linear_with(kernels(options.backend), context, options.batch_invariant, problem);
}

void linear_with(const Kernels& isa, const Context& context, bool batch_invariant,
                 const LinearProblem& problem) {
  const auto* packed = std::get_if<PackedView>(&problem.weight);
  const QuantizedView weight =
      packed != nullptr ? plain_view(*packed) : std::get<QuantizedView>(problem.weight);
  Epilogue epilogue = problem.epilogue;
  epilogue.weight_scales = weight.global_scale;

  const bool use_panels =
      problem.columns == 0 || (!batch_invariant && problem.tokens >= isa.panels.least_tokens);
  const Multiplier& kernel = use_panels ? isa.panels : isa.rows;
  const Floats x =
      std::visit([&](const auto& view) { return arrange(context, kernel, view); }, problem.x);
  const int64_t padded_columns = round_up(problem.columns, kRun);
  const int64_t row_tasks = ceil_div(problem.rows, kernel.task_rows);
  const ValueTables& tables = value_tables(weight.format);
  const int64_t tasks = row_tasks * ceil_div(problem.tokens, kernel.task_tokens);
  parallel_for(context, tasks, 1, [&](int64_t index, int64_t) {
    const int64_t first_row = index % row_tasks * kernel.task_rows;
    const int64_t first_token = index / row_tasks * kernel.task_tokens;
    alignas(64) SumRow sums[kMaxTaskRows];
    const Task task{
        .weight = weight,
        .tables = &tables,
        .first_row = first_row,
        .rows = static_cast<int>(smaller<int64_t>(kernel.task_rows, problem.rows - first_row)),
        .x = x.get() + first_token * places(kernel, padded_columns),
        .tokens =
            static_cast<int>(smaller<int64_t>(kernel.task_tokens, problem.tokens - first_token)),
        .padded_columns = padded_columns,
        .sums = sums};
    kernel.multiply(task);
    isa.store_sums(epilogue, task, first_token);
  });
}

}  // namespace blockscale::cpu
