// The expert layer's step between its products. A block takes a row, since its scale spans it.
#include "cuda/moe/stage_row.cuh"
#include "cuda/moe/steps.h"

namespace blockscale::gpu {
namespace {

struct Activation {
  SwiGlu rule;
  GateUpOrder order;
  MatrixView bias;
  GateUpOrder bias_order;
};

struct OneRow {
  int row;

  __device__ auto operator()() const {
    return [row = row](auto visit) { visit(row); };
  }
};

// Adds the gate and up values of 16 channels, from one row of `matrix`.
__device__ __forceinline__ void add_gate_up(const MatrixView& matrix, int row, GateUpOrder order,
                                            int channel, float (&sums)[2][kChunk]) {
  const bool is_halves = order == GateUpOrder::kHalves;
  float values[2][kChunk];
  load_chunk<false>(matrix, row, is_halves ? channel : 2 * channel, values[0]);
  load_chunk<false>(matrix, row, is_halves ? matrix.columns / 2 + channel : 2 * channel + kChunk,
                    values[1]);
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

__global__ void __launch_bounds__(kFlatThreads)
    activate_kernel(const RowSource source, const RowPlan plan, const MatrixView sums,
                    const Activation activation, const StagedRows out) {
  const bool has_bias = activation.bias.data != nullptr;
  for_each_used_row(source, plan, [&](int row, int) {
    const int expert = has_bias ? expert_of_row(source, plan, row) : 0;
    const auto load_values = [&](int channel, float(&values)[kChunk]) {
      float parts[2][kChunk] = {};
      if (channel < out.columns) {
        add_gate_up(sums, row, activation.order, channel, parts);
        if (has_bias) add_gate_up(activation.bias, expert, activation.bias_order, channel, parts);
      }
      BS_UNROLL
      for (int i = 0; i < kChunk; ++i)
        values[i] = bf16_to_float(float_to_bf16(swiglu(activation.rule, parts[0][i], parts[1][i])));
    };
    stage_row(out, 1, load_values, OneRow{row});
  });
}

__global__ void __launch_bounds__(kFlatThreads)
    quantize_hidden_kernel(const RowSource source, const RowPlan plan, const MatrixView h,
                           const StagedRows out) {
  for_each_used_row(source, plan, [&](int row, int) {
    stage_row(
        out, 1,
        [&](int column, float(&values)[kChunk]) { load_chunk<true>(h, row, column, values); },
        OneRow{row});
  });
}

}  // namespace

void stage_hidden(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
                  bool is_fused) {
  const RowSource& source = problem.source;
  const Experts& experts = problem.experts;
  const Grid grid{row_blocks(source, source.rows()),
                  smaller(round_up(problem.width / kChunk, 32), kFlatThreads)};
  if (is_fused) {
    launch(stream, quantize_hidden_kernel, grid, source, buffers.plan, read_only(buffers.sums),
           buffers.h);
  } else {
    launch(stream, activate_kernel, grid, source, buffers.plan, read_only(buffers.sums),
           {experts.activation, experts.weight_order, experts.gate_up.bias, experts.bias_order},
           buffers.h);
  }
}

}  // namespace blockscale::gpu
