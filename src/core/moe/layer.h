// A validated expert layer, its chunks, and its two products as the GEMMs take them.
//
// A chunk runs in five steps: gather x into rows sorted by expert, multiply by gate and up, stage
// the hidden rows, multiply by down, and combine. shared.h has the shared expert's part in them.
#pragma once

#include "core/gemm/linear.h"
#include "core/moe/workspace.h"

namespace blockscale {

// Where a chunk's rows come from. Masked, expert e's start at row e * tokens.
struct RowSource {
  int experts = 0;
  int tokens = 0;  // in a matrix of x
  bool is_masked = false;
  Routing routing = {};
  const std::int32_t* counts = nullptr;
  int skipped_rows = 0;   // that earlier chunks took from each count
  int expected_rows = 0;  // of an expert

  BS_INLINE int top_k() const { return static_cast<int>(routing.weights.columns); }
  BS_INLINE int64_t rows() const { return int64_t{tokens} * (is_masked ? experts : top_k()); }
  BS_INLINE int count(int expert) const {
    return smaller(larger(counts[expert], skipped_rows) - skipped_rows, tokens);
  }
};

// There is a token, and neither H nor I is zero. Without a gate, every GateUpOrder is kInterleaved,
// under which rows stay where they are.
struct MoeProblem {
  Experts experts;
  int hidden = 0;
  int width = 0;
  RowSource source;
  ExpertInput x;
  Steps x_steps = {};
  MutableMatrixView out;
  int64_t out_step = 0;
  void* workspace = nullptr;
  std::optional<SharedExpert> shared = std::nullopt;  // never in a masked layer
  int shared_width = 0;
  // If set, the routing's weights and ids are its results, which are still to be computed.
  std::optional<RouteArguments> router = std::nullopt;

  // Of the first product, for an h of that many channels.
  int64_t sum_columns(int64_t channels) const {
    return channels * rows_per_channel(experts.activation_kind);
  }
};

namespace cpu {
void run(const Target& target, const MoeProblem& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const MoeProblem& problem);
}  // namespace gpu

inline MoeProblem token_range(MoeProblem problem, int64_t first, int64_t count) {
  RowSource& source = problem.source;
  source.tokens = static_cast<int>(count);
  source.skipped_rows = static_cast<int>(first);
  problem.out = matrix_at(problem.out, {problem.out.row_stride}, first);
  if (auto* fp8 = std::get_if<Fp8View>(&problem.x)) {
    *fp8 = matrix_at(*fp8, {fp8->code_row_stride, fp8->scale_row_stride, fp8->global_scale.stride},
                     first);
  } else {
    auto& floats = std::get<MatrixView>(problem.x);
    floats = matrix_at(floats, {floats.row_stride}, first);
  }
  if (source.is_masked || source.top_k() == 0) return problem;
  Routing& routing = source.routing;
  routing.weights = matrix_at(routing.weights, {routing.weights.row_stride}, first);
  routing.ids.data = static_cast<const char*>(routing.ids.data) +
                     first * routing.ids.row_stride * id_bytes(routing.ids.type);
  return problem;
}

// Of a masked layer.
inline MoeProblem expert_range(MoeProblem problem, int64_t first, int64_t count) {
  problem.experts.count = count;
  problem.source.experts = static_cast<int>(count);
  problem.source.counts += first;
  for (Projection* each : {&problem.experts.gate_up, &problem.experts.down}) {
    std::visit([&](auto& view) { view = matrix_at(view, each->steps, first); }, each->weight);
    if (each->bias.data != nullptr)
      each->bias = matrix_at(each->bias, {each->bias.row_stride}, first);
  }
  std::visit([&](auto& view) { view = matrix_at(view, problem.x_steps, first); }, problem.x);
  problem.out = matrix_at(problem.out, {problem.out_step}, first);
  return problem;
}

// Of the gate and up sums. Unfused, FP8 experts save memory traffic so, and their h is about to be
// rounded far more. The fused kernel rounds them alike.
template <class AnyExperts>
DType sum_type(const AnyExperts& experts) {
  const bool is_fp8 = std::holds_alternative<Fp8View>(experts.gate_up.weight) &&
                      experts.down.activations == Activations::kFp8;
  return is_fp8 ? DType::kBFloat16 : DType::kFloat32;
}

// The most that a chunk may hold. There is room for gates, even if the activation has none.
struct ChunkSize {
  RowSizes sizes;
  int64_t rows;
  SharedRows shared;

  ChunkSize(const MoeProblem& problem, bool is_fused)
      : sizes(problem.hidden, problem.width,
              is_fused ? 2 : 2 * element_bytes(sum_type(problem.experts))),
        rows(ExpertWorkspace::chunk_rows(sizes, problem.source.rows())) {
    if (!problem.shared) return;
    shared = ExpertWorkspace::shared_rows(
        {problem.hidden, problem.shared_width, 2 * element_bytes(sum_type(*problem.shared))},
        problem.source.tokens);
  }

  int64_t bytes() const { return ExpertWorkspace::bytes(sizes, rows) + shared.bytes(); }
  ExpertWorkspace lay_out(void* memory) const { return {memory, sizes, rows, shared}; }
  int64_t tokens() const { return shared.count > 0 ? shared.count : kMaxDimension; }
};

// Calls visit(a problem of at most that many rows and tokens) until all is covered.
template <class Visit>
void for_each_chunk(const MoeProblem& problem, int64_t rows, Visit visit,
                    int64_t most_tokens = kMaxDimension) {
  const RowSource& source = problem.source;
  const int64_t per_token = source.is_masked ? 1 : source.top_k();
  const int64_t most = smaller(per_token == 0 ? source.tokens : rows / per_token, most_tokens);
  const int64_t tokens = ceil_div(int64_t{source.tokens}, ceil_div(int64_t{source.tokens}, most));
  for (int64_t token = 0; token < source.tokens; token += tokens) {
    const MoeProblem part = token_range(problem, token, smaller(tokens, source.tokens - token));
    if (!source.is_masked) {
      visit(part);
      continue;
    }
    for (int64_t expert = 0; expert < source.experts; expert += rows / tokens)
      visit(expert_range(part, expert, smaller(rows / tokens, source.experts - expert)));
  }
}

inline StagedRows staged_x(const MoeProblem& problem, Activations format,
                           const ExpertWorkspace& memory) {
  StagedRows x{format, problem.hidden, memory.outer, memory.outer_scales};
  if (const auto* fp8 = std::get_if<Fp8View>(&problem.x)) {
    if (x.format == Activations::kNvfp4) x.format = Activations::kBf16;
    if (x.format == Activations::kFp8) x.block_scales = memory.block_scales;
    x.block_columns = fp8->block_columns;
  }
  if (x.format == Activations::kBf16) x.scales = nullptr;
  return x;
}

inline StagedRows staged_h(StagedRows h) {
  h.rule = hidden_rule();
  if (h.format == Activations::kBf16) h.scales = nullptr;
  return h;
}

// A chunk's matrices in the workspace.
struct ExpertBuffers {
  RowPlan plan;
  StagedRows x;
  MutableMatrixView sums;  // of gate and up; or fused, h in padded rows
  StagedRows h;
  MutableMatrixView results;

  ExpertBuffers(const MoeProblem& problem, const ExpertWorkspace& memory, bool is_fused)
      : plan(memory.plan),
        x(staged_x(problem, problem.experts.gate_up.activations, memory)),
        sums{memory.middle, sum_type(problem.experts), problem.source.rows(),
             problem.sum_columns(problem.width), problem.sum_columns(problem.width)},
        h(staged_h(
            {problem.experts.down.activations, problem.width, memory.inner, memory.inner_scales})),
        results{memory.outer, DType::kBFloat16, problem.source.rows(), problem.hidden,
                problem.hidden} {
    if (!is_fused) return;
    const int64_t padded = round_up(problem.width, StagedRows::kAlignment / 2);
    sums = {memory.middle, DType::kBFloat16, sums.rows, problem.width, padded};
    if (h.format == Activations::kBf16) h.data = memory.middle;
  }
};

// In place of gathered rows of x: a row for each token, and each sorted row's token. The scales
// are gathered all the same.
struct ListedRows {
  StagedRows x;
  uint16_t* tokens;  // with room for ExpertWorkspace::kSpareRows more
};

// Multiplies the first out.rows of `input` by one weight.
inline LinearProblem staged_product(const WeightView& weight, const StagedRows& input,
                                    const MutableMatrixView& out) {
  const int64_t rows = out.rows;
  LinearProblem product{
      .groups = {.tokens = static_cast<int>(rows)},
      .rows = out.columns,
      .columns = input.columns,
      .x = MatrixView{input.data, DType::kBFloat16, rows, input.columns, input.padded_columns()},
      .weight = weight,
      .epilogue = {.out = out, .token_scales = {input.scales, 1}},
      .is_rounded_later = true,
      .zeroes_unused_rows = false};
  if (input.format != Activations::kFp8) return product;
  Fp8View x{rows, input.columns, input.data, input.row_bytes(), input.block_scales, input.blocks()};
  x.block_columns = input.block_columns;
  if (input.block_scales == nullptr) {
    // The row's scale serves as that of each of its blocks.
    x.scales = input.scales;
    x.scale_row_stride = 1;
    x.scale_column_stride = 0;
    x.block_columns = std::holds_alternative<Fp8View>(weight) ? 128 : kCoarseColumns;
    product.epilogue.token_scales = {};
  }
  product.x = x;
  return product;
}

// One of the routed experts' two products, without its bias.
inline LinearProblem expert_product(const MoeProblem& problem, const RowPlan& plan,
                                    const Projection& projection, const StagedRows& input,
                                    MutableMatrixView out) {
  const RowSource& source = problem.source;
  const int64_t rows = source.is_masked ? source.tokens : source.rows();
  const int64_t step = source.is_masked ? rows : 0;
  out.rows = rows;
  LinearProblem product = staged_product(projection.weight, input, out);
  product.groups = {source.is_masked ? Grouping::kMasked : Grouping::kOffsets, source.experts,
                    static_cast<int>(rows), plan.index,
                    smaller(source.expected_rows, static_cast<int>(rows))};
  product.x_steps = {step * input.padded_columns()};
  if (const auto* x = std::get_if<Fp8View>(&product.x))
    product.x_steps.scales = step * x->scale_row_stride;
  product.weight_steps = projection.steps;
  product.epilogue.out_step = step * out.row_stride;
  product.epilogue.token_scale_step = step;
  return product;
}

}  // namespace blockscale
