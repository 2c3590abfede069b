// The expert layer's step between its products. A block takes a row, since its scale spans it.
#include "cuda/moe/stage_row.cuh"
#include "cuda/moe/steps.h"

namespace blockscale::gpu {
namespace {

struct Activation {
  ActivationKind kind;
  SwiGlu rule;
  GateUpOrder order;
  MatrixView bias;
  GateUpOrder bias_order;
};

// Adds the gate and up values of 16 channels, from one row of `matrix`. Without a gate, both are
// the ups.
__device__ __forceinline__ void add_gate_up(const MatrixView& matrix, int row, GateUpOrder order,
                                            bool has_gate, int channel, float (&sums)[2][kChunk]) {
  const bool is_halves = order == GateUpOrder::kHalves || !has_gate;
  const int64_t first_up = has_gate ? matrix.columns / 2 : 0;
  float values[2][kChunk];
  load_chunk<false>(matrix, row, is_halves ? channel : 2 * channel, values[0]);
  load_chunk<false>(matrix, row, is_halves ? first_up + channel : 2 * channel + kChunk, values[1]);
  BS_UNROLL
  for (int i = 0; i < 2 * kChunk; ++i)
    sums[i % 2][i / 2] += is_halves ? values[i % 2][i / 2] : values[i / kChunk][i % kChunk];
}

__device__ __forceinline__ int expert_of_row(const RowSource& source, const RowPlan& plan,
                                             int row) {
  if (source.is_masked) return blockIdx.y;
  int expert = 0;
  for (int step = kMaxExperts / 2; step > 0; step /= 2) {
    if (expert + step < source.experts && plan.index[expert + step] <= row) expert += step;
  }
  return expert;
}

__device__ __forceinline__ void activate_row(const MatrixView& sums, const Activation& activation,
                                             bool has_bias, int expert, int row,
                                             const StagedRows& out) {
  const auto load_values = [&](int channel, float(&values)[kChunk]) {
    float parts[2][kChunk] = {};
    if (channel < out.columns) {
      const bool has_gate = is_gated(activation.kind);
      add_gate_up(sums, row, activation.order, has_gate, channel, parts);
      if (has_bias)
        add_gate_up(activation.bias, expert, activation.bias_order, has_gate, channel, parts);
    }
    with_activation(activation.kind, [&]<ActivationKind kKind>() {
      BS_UNROLL
      for (int i = 0; i < kChunk; ++i)
        values[i] = activate<kKind>(activation.rule, parts[0][i], parts[1][i]);
    });
    BS_UNROLL
    for (float& value : values) value = bf16_to_float(float_to_bf16(value));
  };
  stage_row(out, 1, load_values, OneRow{row});
}

__device__ __forceinline__ void quantize_row(const MatrixView& h, int row, const StagedRows& out) {
  stage_row(
      out, 1, [&](int column, float(&values)[kChunk]) { load_chunk<true>(h, row, column, values); },
      OneRow{row});
}

__global__ void __launch_bounds__(kFlatThreads)
    activate_kernel(const RowSource source, const RowPlan plan, const MatrixView sums,
                    const Activation activation, const StagedRows out) {
  const bool has_bias = activation.bias.data != nullptr;
  for_each_used_row(source, plan, [&](int row, int) {
    const int expert = has_bias ? expert_of_row(source, plan, row) : 0;
    activate_row(sums, activation, has_bias, expert, row, out);
  });
}

__global__ void __launch_bounds__(kFlatThreads)
    quantize_hidden_kernel(const RowSource source, const RowPlan plan, const MatrixView h,
                           const StagedRows out) {
  for_each_used_row(source, plan, [&](int row, int) { quantize_row(h, row, out); });
}

struct HiddenRows {
  MatrixView sums;
  Activation activation;
  StagedRows out;
};

struct JointRows {
  HiddenRows shared;
  HiddenRows routed;  // without a bias
  const RowSummary* summary;
  bool is_fused;
};

// A block for each of the shared expert's rows. Any further ones take a routed row each, whose
// number they read ahead, as for_each_used_row() does.
__global__ void __launch_bounds__(kFlatThreads)
    activate_shared_kernel(const __grid_constant__ JointRows joint) {
  const auto shared_rows = static_cast<int>(joint.shared.sums.rows);
  const bool is_routed = blockIdx.x >= shared_rows;
  const int row = static_cast<int>(blockIdx.x) - (is_routed ? shared_rows : 0);
  const HiddenRows& mine = is_routed ? joint.routed : joint.shared;
  allow_next_kernel();
  const int count = is_routed ? __ldcg(&joint.summary->rows) : shared_rows;
  wait_for_prior_kernel();
  if (row >= count) return;
  if (is_routed && joint.is_fused) {
    quantize_row(joint.routed.sums, row, joint.routed.out);
  } else {
    activate_row(mine.sums, mine.activation, false, 0, row, mine.out);
  }
}

int row_threads(int width) { return smaller(round_up(width / kChunk, 32), kFlatThreads); }

}  // namespace

void stage_hidden(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
                  bool is_fused) {
  const RowSource& source = problem.source;
  const Experts& experts = problem.experts;
  const Grid grid{row_blocks(source, source.rows()), row_threads(problem.width)};
  if (is_fused) {
    launch(stream, quantize_hidden_kernel, grid, source, buffers.plan, read_only(buffers.sums),
           buffers.h);
  } else {
    launch(stream, activate_kernel, grid, source, buffers.plan, read_only(buffers.sums),
           {experts.activation_kind, experts.activation, experts.weight_order, experts.gate_up.bias,
            experts.bias_order},
           buffers.h);
  }
}

void stage_shared_hidden(const Stream& stream, const MoeProblem& problem,
                         const SharedBuffers& shared, const ExpertBuffers* routed, bool is_fused) {
  const Experts& experts = problem.experts;
  const auto rows_of = [&](const auto& buffers, GateUpOrder order) {
    return HiddenRows{read_only(buffers.sums),
                      {experts.activation_kind, experts.activation, order, {}, order},
                      buffers.h};
  };
  JointRows joint{rows_of(shared, shared.expert.weight_order), {}, nullptr, is_fused};
  if (routed != nullptr) {
    joint.routed = rows_of(*routed, experts.weight_order);
    joint.summary = routed->plan.summary;
  }
  const Grid grid{dim3(static_cast<unsigned>(shared.sums.rows + joint.routed.sums.rows)),
                  row_threads(larger(shared.h.columns, joint.routed.out.columns))};
  launch(stream, activate_shared_kernel, grid, joint);
}

}  // namespace blockscale::gpu
