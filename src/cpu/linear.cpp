// The CPU's matrix product. x is copied once, in the order that the kernel wants. Threads then take
// tasks of a few dozen weight rows, and never hold more of the weight decoded than one small panel.
// Groups take turns.
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "core/gemm/cpu_layout.h"
#include "core/gemm/linear.h"
#include "cpu/kernels.h"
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

float activation(const Fp8View& x, int64_t token, int64_t column) {
  return load_code(x, token, column) * load_block_scale(x, token, column);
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
void arrange_run(const Multiplier& kernel, const View x, bool exists, int64_t token,
                 int64_t first_column, float* out) {
  uint32_t bits[kRun] = {};
  const int64_t count = exists ? smaller<int64_t>(kRun, x.columns - first_column) : 0;
  for (int64_t i = 0; i < count; ++i) bits[i] = float_bits(activation(x, token, first_column + i));
  const uint8_t* order = kernel.column_order;
  for (int64_t i = 0; i < places(kernel, kRun); ++i) {
    const uint32_t word =
        kernel.x_in_pairs ? bits[order[2 * i]] >> 16 | bits[order[2 * i + 1]] : bits[order[i]];
    std::memcpy(&out[i * kernel.strip_tokens], &word, sizeof word);
  }
}

template <class View>
Floats arrange(const Context& context, const Multiplier& kernel, const View& x, int64_t first_token,
               int64_t tokens) {
  const int64_t runs = ceil_div(x.columns, kRun);
  const int64_t pieces = ceil_div(tokens, kernel.strip_tokens) * runs;
  const int64_t piece_size = places(kernel, kRun) * kernel.strip_tokens;
  Floats arranged(
      static_cast<float*>(operator new[](pieces* piece_size * sizeof(float), kCacheLine)));
  parallel_for(context, pieces, row_grain(piece_size), [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      for (int t = 0; t < kernel.strip_tokens; ++t) {
        const int64_t token = piece / runs * kernel.strip_tokens + t;
        arrange_run(kernel, x, token < tokens, first_token + token, piece % runs * kRun,
                    &arranged[piece * piece_size + t]);
      }
    }
  });
  return arranged;
}

Floats quantize_and_arrange(const Target& target, const Multiplier& kernel, MatrixView x,
                            const Segment& segment, int block_columns) {
  x = matrix_at(x, {x.row_stride}, segment.first_token);
  x.rows = segment.tokens;
  const int64_t blocks = ceil_div(x.columns, block_columns);
  std::vector<uint8_t> codes(x.rows * x.columns);
  std::vector<float> scales(x.rows * blocks);
  const MutableFp8View quantized{.rows = x.rows,
                                 .columns = x.columns,
                                 .codes = codes.data(),
                                 .code_row_stride = x.columns,
                                 .scales = scales.data(),
                                 .scale_row_stride = blocks,
                                 .block_columns = block_columns};
  run(target, Fp8Problem{x, quantized, kInputRule});
  return arrange(target.context, kernel, read_only(quantized), 0, x.rows);
}

// A segment's x, ready for its kernel.
struct Part {
  Segment segment;
  const Multiplier* kernel;
  Floats x;
};

const Multiplier& choose_kernel(const Kernels& isa, bool batch_invariant,
                                const LinearProblem& problem, int tokens) {
  const bool is_fp8 = std::holds_alternative<Fp8View>(problem.weight);
  const bool is_plain = std::holds_alternative<MatrixView>(problem.weight);
  const Multipliers& both = is_fp8 ? isa.fp8 : is_plain ? isa.bf16 : isa.fp4;
  const bool fits_bf16 = &both == &isa.fp4 && !std::holds_alternative<Fp8View>(problem.x);
  const Multiplier& panels =
      fits_bf16 && isa.bf16_panels != nullptr ? *isa.bf16_panels : both.panels;
  const bool use_panels =
      problem.columns == 0 || (!batch_invariant && tokens >= panels.least_tokens);
  return use_panels ? panels : both.rows;
}

Floats prepare_x(const Target& target, const Multiplier& kernel, const LinearProblem& problem,
                 const Segment& segment) {
  if (problem.fp8_columns > 0) {
    const MatrixView x = matrix_at(std::get<MatrixView>(problem.x), problem.x_steps, segment.group);
    return quantize_and_arrange(target, kernel, x, segment, problem.fp8_columns);
  }
  return std::visit(
      [&](const auto& first) {
        return arrange(target.context, kernel, matrix_at(first, problem.x_steps, segment.group),
                       segment.first_token, segment.tokens);
      },
      problem.x);
}

// Sets the task's weight, and returns its global scales.
RowScales set_weight(const Fp8View& weight, Task& task) {
  task.fp8_weight = weight;
  return weight.global_scale;
}

RowScales set_weight(const MatrixView& weight, Task& task) {
  task.bf16_weight = weight;
  return {};
}

RowScales set_weight(const QuantizedView& weight, Task& task) {
  task.weight = weight;
  task.tables = &value_tables(weight.format);
  return weight.global_scale;
}

RowScales set_weight(const PackedView& weight, Task& task) {
  return set_weight(plain_view(weight), task);
}

void multiply(const Kernels& isa, const Context& context, const LinearProblem& problem,
              const Part& part) {
  const Segment& segment = part.segment;
  const Multiplier& kernel = *part.kernel;
  Task whole{};
  whole.padded_columns = round_up(problem.columns, kRun);
  Epilogue epilogue = of_group(problem.epilogue, segment.group);
  epilogue.weight_scales = std::visit(
      [&](const auto& first) {
        return set_weight(matrix_at(first, problem.weight_steps, segment.group), whole);
      },
      problem.weight);
  const int64_t row_tasks = ceil_div(problem.rows, kernel.task_rows);
  const int64_t tasks = row_tasks * ceil_div(segment.tokens, kernel.task_tokens);
  parallel_for(context, tasks, 1, [&](int64_t index, int64_t) {
    const int64_t first_token = index / row_tasks * kernel.task_tokens;
    alignas(64) SumRow sums[kMaxTaskRows];
    Task task = whole;
    task.first_row = index % row_tasks * kernel.task_rows;
    task.rows = static_cast<int>(smaller<int64_t>(kernel.task_rows, problem.rows - task.first_row));
    task.x = part.x.get() + first_token * places(kernel, task.padded_columns);
    task.tokens =
        static_cast<int>(smaller<int64_t>(kernel.task_tokens, segment.tokens - first_token));
    task.sums = sums;
    kernel.multiply(task);
    isa.store_sums(epilogue, task, segment.first_token + first_token);
  });
}

void zero_unused_rows(const Groups& groups, const MutableMatrixView& out) {
  int end = 0;
  for (int i = 0; i <= groups.count; ++i) end = larger(end, groups.clamped(i));
  for (int row = 0; row < groups.tokens; ++row) {
    if (row >= groups.clamped(0) && row < end) continue;
    std::memset(matrix_at(out, {out.row_stride}, row).data, 0,
                out.columns * element_bytes(out.dtype));
  }
}

}  // namespace

void run(const Target& target, const LinearProblem& problem) {
  run_with(kernels(target.options.backend), target, problem);
}

void run_with(const Kernels& isa, const Target& target, const LinearProblem& problem) {
  const Groups& groups = problem.groups;
  std::vector<Part> waiting;  // until all of an x that `out` overlaps has been read
  int start = 0;
  for (int number = 0; number < groups.segments(); ++number) {
    start = larger(start, groups.least_start(number));
    const Segment segment = groups.segment(number, start);
    if (segment.tokens == 0) continue;
    const Multiplier& kernel =
        choose_kernel(isa, target.options.batch_invariant, problem, segment.tokens);
    Part part{segment, &kernel, prepare_x(target, kernel, problem, segment)};
    if (problem.out_overlaps_x) {
      waiting.push_back(std::move(part));
    } else {
      multiply(isa, target.context, problem, part);
    }
  }
  for (const Part& part : waiting) multiply(isa, target.context, problem, part);
  if (groups.kind == Grouping::kOffsets && problem.zeroes_unused_rows)
    zero_unused_rows(groups, problem.epilogue.out);
}

}  // namespace blockscale::cpu
