// The expert layer's last step. A thread takes 8 columns of a token, and adds its slots in order,
// and then the shared expert's result.

#include "cuda/moe/stage_row.cuh"
#include "cuda/moe/steps.h"

namespace blockscale::gpu {
namespace {

constexpr int kColumns = 8;
constexpr int kThreads = 128;

struct Results {
  MatrixView rows;
  MatrixView bias;
};

// Some columns of one row, with their loads in flight.
class Result {
 public:
  __device__ void fetch(const Results& results, bool has_bias, RowPlace place, int column) {
    if (place.row < 0) return;
    row_ = fetch_chunk<true, kColumns>(results.rows, place.row, column);
    if (has_bias) bias_ = fetch_chunk<false, kColumns>(results.bias, place.expert, column);
  }

  __device__ void convert(const Results& results, bool has_bias, float (&values)[kColumns]) const {
    row_.convert(DType::kBFloat16, values);
    if (!has_bias) return;
    float biases[kColumns];
    bias_.convert(results.bias.dtype, biases);
    BS_UNROLL
    for (int i = 0; i < kColumns; ++i) values[i] += biases[i];
  }

 private:
  RawChunk<kColumns> row_ = {};
  RawChunk<kColumns> bias_ = {};
};

template <bool kHasBias, bool kHasShared>
__global__ void __launch_bounds__(kThreads, kHasBias ? 5 : 8 - kHasShared)
    combine_kernel(const RowSource source, const RowPlace* all_places, const Results results,
                   const MutableMatrixView out, const MatrixView shared_results) {
  constexpr int kBatch = kHasBias ? 4 : 6;  // slots whose loads are in flight together
  const Routing& routing = source.routing;
  const int token = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kColumns;
  const int slots = source.experts == 0 ? 0 : source.top_k();
  RowPlace places[kBatch];
  const auto read_places = [&](int first) {
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const auto* place = reinterpret_cast<const int2*>(all_places) + token * slots + first + i;
      const int2 both = first + i < slots ? __ldcg(place) : int2{-1, -1};
      places[i] = {both.x, both.y};
    }
  };
  allow_next_kernel();
  read_places(0);  // ahead, as for_each_used_row() does
  if (threadIdx.x < slots) prefetch_chunk<false>(routing.weights, token, 0);
  BS_UNROLL
  for (const RowPlace& place : places) {
    if (kHasBias && place.row >= 0) prefetch_chunk<false>(results.bias, place.expert, column);
  }
  wait_for_prior_kernel();
  if (column >= out.columns) return;
  RawChunk<kColumns> shared = {};
  if constexpr (kHasShared) shared = fetch_chunk<true, kColumns>(shared_results, token, column);
  float sums[kColumns] = {};
#pragma unroll 1
  for (int first = 0; first < slots; first += kBatch) {
    if (first > 0) read_places(first);
    uint32_t weights[kBatch];
    Result parts[kBatch];
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) parts[i].fetch(results, kHasBias, places[i], column);
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i)
      weights[i] = load_bits(routing.weights, token, smaller(first + i, slots - 1));
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (places[i].row < 0) continue;
      float values[kColumns];
      parts[i].convert(results, kHasBias, values);
      const float weight = routing.scale * element_to_float(routing.weights.dtype, weights[i]);
      BS_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[c] = fmaf(weight, values[c], sums[c]);
    }
  }
  if constexpr (kHasShared) {
    float values[kColumns];
    shared.convert(DType::kBFloat16, values);
    BS_UNROLL
    for (int c = 0; c < kColumns; ++c) sums[c] += values[c];
  }
  store_chunk<false>(out, token, column, sums);
}

__global__ void __launch_bounds__(kFlatThreads)
    copy_results_kernel(const RowSource source, const RowPlan plan, const Results results,
                        const MutableMatrixView out, int64_t out_step) {
  for_each_used_row(source, plan, [&](int row, int token) {
    for (int column = threadIdx.x * kColumns; column < out.columns;
         column += kFlatThreads * kColumns) {
      float values[kColumns];
      const bool has_bias = results.bias.data != nullptr;
      Result result;
      result.fetch(results, has_bias, {row, static_cast<int>(blockIdx.y)}, column);
      result.convert(results, has_bias, values);
      store_chunk<false>(matrix_at(out, {out_step}, blockIdx.y), token, column, values);
    }
  });
}

}  // namespace

void combine(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
             const MatrixView& shared_results) {
  const RowSource& source = problem.source;
  const Results results{read_only(buffers.results), problem.experts.down.bias};
  if (source.is_masked) {
    launch(stream, copy_results_kernel, {row_blocks(source, source.rows()), kFlatThreads}, source,
           buffers.plan, results, problem.out, problem.out_step);
    return;
  }
  const bool has_bias = results.bias.data != nullptr;
  auto kernel = has_bias ? combine_kernel<true, false> : combine_kernel<false, false>;
  if (shared_results.data != nullptr)
    kernel = has_bias ? combine_kernel<true, true> : combine_kernel<false, true>;
  launch(stream, kernel,
         {dim3(source.tokens, ceil_div(problem.hidden, kThreads * kColumns)), kThreads}, source,
         buffers.plan.places, results, problem.out, shared_results);
}

}  // namespace blockscale::gpu
