// The CPU's matrix product. x is copied once, as floats in the kernels' order. Threads then take
// tasks of kTaskRows weight rows, and never hold more of the weight decoded than one small panel.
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

// To [groups][padded_columns][group_tokens], with zeros as padding.
template <class View>
Floats arrange(const Context& context, const Kernels& isa, const View& x, int group_tokens) {
  const int64_t runs = ceil_div(x.columns, kRun);
  const int64_t pieces = ceil_div(x.rows, group_tokens) * runs;
  const int64_t piece_size = int64_t{kRun} * group_tokens;
  Floats arranged(
      static_cast<float*>(operator new[](pieces* piece_size * sizeof(float), kCacheLine)));
  parallel_for(context, pieces, row_grain(piece_size), [&, x](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t first_token = piece / runs * group_tokens;
      const int64_t first_column = piece % runs * kRun;
      for (int t = 0; t < group_tokens; ++t) {
        float* out = &arranged[piece * piece_size + t];
        for (const int offset : isa.column_order) {
          const bool exists = first_token + t < x.rows && first_column + offset < x.columns;
          *out = exists ? activation(x, first_token + t, first_column + offset) : 0;
          out += group_tokens;
        }
      }
    }
  });
  return arranged;
}

void store_sums(const Epilogue& epilogue, const Task& task, int64_t first_token) {
  RowTerms terms[kTaskRows];
  for (int r = 0; r < task.rows; ++r)
    terms[r] = row_terms(epilogue, fetch_row_terms(epilogue, task.first_row + r));
  const MutableMatrixView out = epilogue.out;
  for (int t = 0; t < task.tokens; ++t) {
    const float scale = load(epilogue.token_scales, first_token + t);
    for (int r = 0; r < task.rows; ++r) {
      store(out, first_token + t, task.first_row + r, finish(task.sums[r][t] * scale, terms[r]));
    }
  }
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
      problem.columns == 0 || (!batch_invariant && problem.tokens > isa.group_tokens * 3 / 4);
  const Floats x = std::visit(
      [&](const auto& view) {
        return arrange(context, isa, view, use_panels ? isa.group_tokens : 1);
      },
      problem.x);
  const int64_t padded_columns = round_up(problem.columns, kRun);
  const int64_t row_tasks = ceil_div(problem.rows, kTaskRows);
  const ValueTables& tables = value_tables(weight.format);
  parallel_for(
      context, row_tasks * ceil_div(problem.tokens, kTaskTokens), 1, [&](int64_t index, int64_t) {
        const int64_t first_row = index % row_tasks * kTaskRows;
        const int64_t first_token = index / row_tasks * kTaskTokens;
        alignas(64) float sums[kTaskRows][kTaskTokens];
        const Task task{
            .weight = weight,
            .tables = &tables,
            .first_row = first_row,
            .rows = static_cast<int>(smaller<int64_t>(kTaskRows, problem.rows - first_row)),
            .x = x.get() + first_token * padded_columns,
            .tokens = static_cast<int>(smaller<int64_t>(kTaskTokens, problem.tokens - first_token)),
            .padded_columns = padded_columns,
            .sums = sums};
        (use_panels ? isa.multiply_panels : isa.multiply_rows)(task);
        store_sums(epilogue, task, first_token);
      });
}

}  // namespace blockscale::cpu
