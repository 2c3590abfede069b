// The expert layer's last step. A thread takes 8 columns of a token, and adds its slots in order.
#include "core/routing.h"
#include "cuda/common/expert_steps.h"
#include "cuda/common/stage_row.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kColumns = 8;
constexpr int kThreads = 128;

struct Results {
  MatrixView rows;
  MatrixView bias;

  __device__ void add_bias(int expert, int column, float (&values)[kColumns]) const {
    float biases[kColumns];
    load_chunk<false>(bias, expert, column, biases);
    BS_UNROLL
    for (int i = 0; i < kColumns; ++i) values[i] += biases[i];
  }
};

template <bool kHasBias>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const RowSource source, const std::int32_t* positions, const Results results,
                   const MutableMatrixView out) {
  constexpr int kBatch = kHasBias ? 4 : 6;  // slots whose loads are in flight together
  const Routing& routing = source.routing;
  const int token = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kColumns;
  const int slots = source.experts == 0 ? 0 : source.top_k();
  if (threadIdx.x < slots)
    prefetch_to_l2(matrix_at(routing.weights, {routing.weights.row_stride}, token).data);
  allow_next_kernel();
  wait_for_prior_kernel();
  if (column >= out.columns) return;
  float sums[kColumns] = {};
#pragma unroll 1
  for (int first = 0; first < slots; first += kBatch) {
    int rows[kBatch];
    uint32_t weights[kBatch];
    RawChunk<kColumns> raw[kBatch];
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      rows[i] = first + i < slots ? positions[token * slots + first + i] : -1;
      weights[i] = load_bits(routing.weights, token, smaller(first + i, slots - 1));
    }
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i)
      raw[i] =
          fetch_chunk<true, kColumns>(results.rows, rows[i], rows[i] < 0 ? out.columns : column);
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] < 0) continue;
      float values[kColumns];
      raw[i].convert(DType::kBFloat16, values);
      if (kHasBias)
        results.add_bias(
            local_expert(routing, source.experts, load_id(routing.ids, token, first + i)), column,
            values);
      const float weight = routing.scale * element_to_float(routing.weights.dtype, weights[i]);
      BS_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[c] = fmaf(weight, values[c], sums[c]);
    }
  }
  store_chunk<false>(out, token, column, sums);
}

__global__ void __launch_bounds__(kFlatThreads)
    copy_results_kernel(const RowSource source, const RowPlan plan, const Results results,
                        const MutableMatrixView out, int64_t out_step) {
  begin_kernel();
  for_each_used_row(source, plan, [&](int row, int token) {
    for (int column = threadIdx.x * kColumns; column < out.columns;
         column += kFlatThreads * kColumns) {
      float values[kColumns];
      load_chunk<true>(results.rows, row, column, values);
      if (results.bias.data != nullptr) results.add_bias(blockIdx.y, column, values);
      store_chunk<false>(matrix_at(out, {out_step}, blockIdx.y), token, column, values);
    }
  });
}

}  // namespace

void combine(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers) {
  const RowSource& source = problem.source;
  const Results results{read_only(buffers.results), problem.experts.down.bias};
  if (source.is_masked) {
    launch(stream, copy_results_kernel, {row_blocks(source, source.rows()), kFlatThreads}, source,
           buffers.plan, results, problem.out, problem.out_step);
    return;
  }
  launch(stream, results.bias.data != nullptr ? combine_kernel<true> : combine_kernel<false>,
         {dim3(source.tokens, ceil_div(problem.hidden, kThreads * kColumns)), kThreads}, source,
         buffers.plan.positions, results, problem.out);
}

}  // namespace blockscale::gpu
