// The expert layer, in the five steps of core/moe/layer.h.
#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "core/moe/routing.h"
#include "core/moe/shared.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

// A row in use, and its place in x.
struct Row {
  int position;
  int expert;
  int matrix;
  int token;
};

std::vector<Row> list_masked_rows(const RowSource& source, const RowPlan& plan) {
  std::vector<Row> rows;
  for (int e = 0; e < source.experts; ++e) {
    plan.index[e] = source.count(e);
    for (int token = 0; token < plan.index[e]; ++token)
      rows.push_back({e * source.tokens + token, e, e, token});
  }
  return rows;
}

std::vector<Row> sort_rows(const RowSource& source, const RowPlan& plan) {
  const int top_k = source.top_k();
  std::vector<int> next(source.experts + 1);
  for (int pair = 0; pair < source.rows(); ++pair) {
    const int expert = local_expert(source.routing, source.experts,
                                    load_id(source.routing.ids, pair / top_k, pair % top_k));
    plan.places[pair] = {-1, expert};
    if (expert >= 0) ++next[expert + 1];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, plan.index);
  std::vector<Row> rows;
  for (int pair = 0; pair < source.rows(); ++pair) {
    RowPlace& place = plan.places[pair];
    if (place.expert < 0) continue;
    place.row = next[place.expert]++;
    rows.push_back({place.row, place.expert, 0, pair / top_k});
  }
  return rows;
}

class Chunk {
 public:
  Chunk(const Target& target, const MoeProblem& problem, const ExpertWorkspace& memory)
      : target_(target),
        isa_(kernels(target.options.backend).floats),
        problem_(problem),
        buffers_(problem, memory, false),
        shared_(shared_buffers(problem, memory, buffers_)),
        rows_((problem.source.is_masked ? list_masked_rows : sort_rows)(problem.source,
                                                                        memory.plan)) {}

  void run() const {
    if (shared_) run_shared(*shared_);
    for_each_used_row(problem_.hidden, [&](const Row& row, float* values) {
      std::visit(
          [&](const auto& x) {
            gather(matrix_at(x, problem_.x_steps, row.matrix), buffers_.x, row, values);
          },
          problem_.x);
    });
    multiply(problem_.experts.gate_up, buffers_.x, buffers_.sums);
    for_each_used_row(problem_.width,
                      [&](const Row& row, float* values) { stage_activated(row, values); });
    multiply(problem_.experts.down, buffers_.h, buffers_.results);
    problem_.source.is_masked ? copy_results() : combine();
  }

 private:
  template <class Body>
  void for_each_used_row(int64_t floats, const Body& body) const {
    for_each_row(target_.context, std::ssize(rows_), floats,
                 [&](int64_t index, float* values) { body(rows_[index], values); });
  }

  void run_shared(const SharedBuffers& shared) const {
    const int tokens = problem_.source.tokens;
    for_each_row(target_.context, tokens, problem_.hidden, [&](int64_t token, float* values) {
      const Row row{.position = static_cast<int>(token),
                    .expert = 0,
                    .matrix = 0,
                    .token = static_cast<int>(token)};
      std::visit([&](const auto& x) { gather(x, shared.x, row, values); }, problem_.x);
    });
    cpu::run(target_, shared.gate_up());
    const int width = problem_.shared_width;
    for_each_row(target_.context, tokens, width, [&](int64_t token, float* values) {
      stage_activated(shared.h, token, values, [&](int channel, int part) {
        return load_part(read_only(shared.sums), token, shared.expert.weight_order, channel, part);
      });
    });
    cpu::run(target_, shared.down(shared.results));
  }

  // `scale` is the row's, unless it is to be found here.
  void stage(const StagedRows& out, int64_t row, float* values, float scale = 1) const {
    if (out.needs_amax()) {
      scale =
          out.scale_for(out.format == Activations::kFp8 ? isa_.amax(values, out.columns)
                                                        : finite_amax(isa_, values, out.columns));
    }
    if (out.scales != nullptr) out.scales[row] = scale;
    uint8_t* target = out.data + row * out.row_bytes();
    if (out.format == Activations::kFp8) {
      isa_.encode_fp8(values, out.columns, out.needs_amax() ? scale : 1, target);
      return;
    }
    for (int i = 0; out.needs_amax() && i < out.columns; i += block_size(Format::kNvfp4))
      round_to_nvfp4(values + i, scale);
    isa_.store_row(values, {target, DType::kBFloat16, 1, out.columns}, 0);
  }

  void gather(const MatrixView& x, const StagedRows& out, const Row& row, float* values) const {
    isa_.load_row(x, row.token, false, values);
    stage(out, row.position, values);
  }

  void gather(const Fp8View& x, const StagedRows& out, const Row& row, float* values) const {
    const float global_scale = load(x.global_scale, row.token);
    for (int block = 0; block < out.blocks(); ++block) {
      const int first = block * x.block_columns;
      float factor = load_block_scale(x, row.token, first);
      if (out.block_scales != nullptr)
        out.block_scales[row.position * out.blocks() + block] = factor;
      factor = out.block_scales != nullptr ? 1 : factor * global_scale;
      for (int i = first; i < smaller(first + x.block_columns, out.columns); ++i)
        values[i] = load_code(x, row.token, i) * factor;
    }
    stage(out, row.position, values, global_scale);
  }

  void multiply(const Projection& projection, const StagedRows& input,
                const MutableMatrixView& out) const {
    if (!rows_.empty())
      cpu::run(target_, expert_product(problem_, buffers_.plan, projection, input, out));
  }

  // A channel's gate (0) or up (1), from sums or a bias. Without a gate, both are its up.
  float load_part(const MatrixView& matrix, int64_t row, GateUpOrder order, int channel,
                  int part) const {
    if (matrix.data == nullptr) return 0;
    const bool has_gate = is_gated(problem_.experts.activation_kind);
    return load(matrix, row,
                has_gate ? gate_up_row(order, matrix.columns / 2, channel, part) : channel);
  }

  // sum(channel, 0) is a gate, and sum(channel, 1) its up.
  template <class Sum>
  void stage_activated(const StagedRows& h, int64_t row, float* values, const Sum& sum) const {
    const SwiGlu& rule = problem_.experts.activation;
    with_activation(problem_.experts.activation_kind, [&]<ActivationKind kKind>() {
      for (int i = 0; i < h.columns; ++i)
        values[i] = bf16_to_float(float_to_bf16(activate<kKind>(rule, sum(i, 0), sum(i, 1))));
    });
    stage(h, row, values);
  }

  void stage_activated(const Row& row, float* values) const {
    const Experts& experts = problem_.experts;
    stage_activated(buffers_.h, row.position, values, [&](int channel, int part) {
      return load_part(read_only(buffers_.sums), row.position, experts.weight_order, channel,
                       part) +
             load_part(experts.gate_up.bias, row.expert, experts.bias_order, channel, part);
    });
  }

  void load_result(int position, int expert, float* values) const {
    const MatrixView& bias = problem_.experts.down.bias;
    isa_.load_row(read_only(buffers_.results), position, false, values);
    if (bias.data != nullptr) isa_.load_row(bias, expert, true, values);
  }

  void copy_results() const {
    for_each_used_row(problem_.hidden, [&](const Row& row, float* values) {
      load_result(row.position, row.expert, values);
      isa_.store_row(values, matrix_at(problem_.out, {problem_.out_step}, row.matrix), row.token);
    });
  }

  void combine() const {
    const RowSource& source = problem_.source;
    const int64_t hidden = problem_.hidden;
    for_each_row(target_.context, source.tokens, 2 * hidden, [&](int64_t token, float* sums) {
      float* values = sums + hidden;
      std::fill_n(sums, hidden, 0);
      for (int slot = 0; slot < source.top_k(); ++slot) {
        const RowPlace place = buffers_.plan.places[token * source.top_k() + slot];
        if (place.row < 0) continue;
        load_result(place.row, place.expert, values);
        const float weight = source.routing.scale * load(source.routing.weights, token, slot);
        for (int64_t i = 0; i < hidden; ++i) sums[i] += weight * values[i];
      }
      if (shared_) isa_.load_row(read_only(shared_->results), token, true, sums);
      isa_.store_row(sums, problem_.out, token);
    });
  }

  const Target& target_;
  const FloatKernels& isa_;
  const MoeProblem& problem_;
  ExpertBuffers buffers_;
  std::optional<SharedBuffers> shared_;
  std::vector<Row> rows_;
};

}  // namespace

void run(const Target& target, const MoeProblem& problem) {
  if (problem.router) run(target, *problem.router);
  const ChunkSize size(problem, false);
  const auto own =
      std::make_unique_for_overwrite<uint8_t[]>(problem.workspace == nullptr ? size.bytes() : 0);
  const ExpertWorkspace memory =
      size.lay_out(problem.workspace == nullptr ? own.get() : problem.workspace);
  for_each_chunk(
      problem, size.rows, [&](const MoeProblem& chunk) { Chunk(target, chunk, memory).run(); },
      size.tokens());
}

}  // namespace blockscale::cpu
