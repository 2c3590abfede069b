// The expert layer's first step. A block converts a token once, and writes it to each of its rows.
//
// Block 0 fills the plan. With few pairs of a token and a slot, the other blocks count out their
// own rows meanwhile; with more, a kernel before this one sorts.
#include "cuda/common/expert_steps.h"
#include "cuda/common/sort_rows.cuh"
#include "cuda/common/stage_row.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kFewPairs = kFlatThreads;

__global__ void __launch_bounds__(kSortThreads) sort_kernel(const Sorting sorting) {
  extern __shared__ int starts[];
  allow_next_kernel();
  wait_for_prior_kernel();
  plan_rows<kSortThreads>(sorting, starts);
  for_each_pair<kSortThreads>(sorting, [&](int pair, int expert) {
    sorting.plan.positions[pair] = expert < 0 ? -1 : atomicAdd(&starts[expert], 1);
  });
}

// A pair's row is the number of pairs that sort before it.
__device__ __forceinline__ void count_out_rows(const Sorting& sorting, int token, int* rows) {
  __shared__ uint32_t keys[kFewPairs];
  constexpr uint32_t kForeign = ~0U;
  const int expert = threadIdx.x < sorting.pairs.count ? sorting.expert_of(threadIdx.x) : -1;
  keys[threadIdx.x] = expert < 0 ? kForeign : expert * kFewPairs + threadIdx.x;
  __syncthreads();
  const int top_k = sorting.source.top_k();
  for (int slot = threadIdx.x / 32; slot < top_k; slot += kFlatThreads / 32) {
    const uint32_t key = keys[token * top_k + slot];
    int before = 0;
    BS_UNROLL
    for (int first = 0; first < kFewPairs; first += 32)
      before += keys[first + threadIdx.x % 32] < key;
    before = __reduce_add_sync(~0U, before);
    if (threadIdx.x % 32 == 0)
      sorting.plan.positions[token * top_k + slot] = rows[slot] = key == kForeign ? -1 : before;
  }
}

template <bool kIdeal, class ForEachTarget>
__device__ __forceinline__ void stage_token(const MatrixView& x, int token, const StagedRows& out,
                                            ForEachTarget for_each_target) {
  stage_row(
      out, 1,
      [&](int column, float(&values)[kChunk]) { load_chunk<kIdeal>(x, token, column, values); },
      for_each_target);
}

template <bool kIdeal, class ForEachTarget>
__device__ __forceinline__ void stage_token(const Fp8View& x, int token, const StagedRows& out,
                                            ForEachTarget for_each_target) {
  const bool keeps_scales = out.block_scales != nullptr;
  const float global_scale = load(x.global_scale, token);
  const auto load_values = [&](int column, float(&values)[kChunk]) {
    RawChunk<kChunk / 4> raw{};
    float factor = 0;
    if (column < out.columns) {
      const auto* codes =
          reinterpret_cast<const char*>(x.codes) + token * x.code_row_stride + column;
      const uint32_t scale_bits = load_scale_bits(x, token, column);
      if (is_aligned(codes, 16)) {
        raw.read<kChunk / 4>(codes);
      } else {
        BS_UNROLL
        for (int i = 0; i < kChunk; ++i)
          raw.words[i / 4] |= uint32_t{static_cast<uint8_t>(codes[i])} << i % 4 * 8;
      }
      factor = scale_to_float(x.scale_type, scale_bits);
      if (keeps_scales && (column & (x.block_columns - 1)) == 0) {
        for_each_target([&](int row) {
          out.block_scales[row * out.blocks() + (column >> column_shift(x))] = factor;
        });
      }
      factor = keeps_scales ? 1 : factor * global_scale;
    }
    BS_UNROLL
    for (int i = 0; i < kChunk; ++i)
      values[i] = e4m3_to_float(raw.words[i / 4] >> i % 4 * 8) * factor;
  };
  stage_row(out, global_scale, load_values, for_each_target);
}

template <class View, bool kIdeal>
__global__ void __launch_bounds__(kFlatThreads)
    gather_kernel(const Sorting sorting, const View x, const Steps steps, const StagedRows out,
                  bool is_sorted) {
  extern __shared__ int numbers[];  // the experts' starts, or a token's rows
  const RowSource& source = sorting.source;
  const int first = static_cast<int>(blockIdx.x) - 1;
  if constexpr (kIdeal) {
    if (first >= 0 && !source.is_masked) prefetch_chunk<true>(x, first, threadIdx.x * kChunk);
  }
  allow_next_kernel();
  wait_for_prior_kernel();
  if (first < 0) {
    if (blockIdx.y == 0 && !is_sorted) plan_rows<kFlatThreads>(sorting, numbers);
    return;
  }
  const int slots = source.is_masked ? 1 : source.top_k();
  const int tokens = source.is_masked ? source.count(blockIdx.y) : source.tokens;
#pragma unroll 1
  for (int token = first; token < tokens; token += gridDim.x - 1) {
    if (source.is_masked) {
      if (threadIdx.x == 0) numbers[0] = blockIdx.y * source.tokens + token;
    } else if (is_sorted) {
      for (int slot = threadIdx.x; slot < slots; slot += kFlatThreads)
        numbers[slot] = sorting.plan.positions[token * slots + slot];
    } else {
      count_out_rows(sorting, token, numbers);
    }
    __syncthreads();
    stage_token<kIdeal>(matrix_at(x, steps, blockIdx.y), token, out, [&](auto visit) {
#pragma unroll 1
      for (int slot = 0; slot < slots; ++slot) {
        if (numbers[slot] >= 0) visit(numbers[slot]);
      }
    });
  }
}

}  // namespace

void gather_rows(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
                 int tile_rows) {
  const RowSource& source = problem.source;
  const Sorting sorting{source, buffers.plan, {source.tokens, source.top_k()}, tile_rows};
  const std::size_t shared_bytes = larger(source.experts, source.top_k()) * sizeof(int);
  const bool is_sorted = sorting.pairs.count > kFewPairs;
  if (is_sorted) launch(stream, sort_kernel, {dim3(1), kSortThreads, shared_bytes}, sorting);
  Grid grid{row_blocks(source, source.tokens), kFlatThreads, shared_bytes};
  ++grid.blocks.x;
  if (const auto* fp8 = std::get_if<Fp8View>(&problem.x)) {
    launch(stream, gather_kernel<Fp8View, false>, grid, sorting, *fp8, problem.x_steps, buffers.x,
           is_sorted);
    return;
  }
  const auto& x = std::get<MatrixView>(problem.x);
  const bool ideal = is_ideal(x) && problem.x_steps.data % 8 == 0;
  launch(stream, ideal ? gather_kernel<MatrixView, true> : gather_kernel<MatrixView, false>, grid,
         sorting, x, problem.x_steps, buffers.x, is_sorted);
}

}  // namespace blockscale::gpu
