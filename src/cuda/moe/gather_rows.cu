// The expert layer's first step. A block converts a token once, and writes it to each of its rows.
//
// Block 0 fills the plan. With few pairs of a token and a slot, the other blocks count out their
// own rows meanwhile; with more, a kernel before this one sorts. A shared expert's row is one more
// slot of each token, which needs no sorting.
#include "cuda/moe/sort_rows.cuh"
#include "cuda/moe/stage_row.cuh"
#include "cuda/moe/steps.h"

namespace blockscale::gpu {
namespace {

constexpr int kSortThreads = 1024;
using FewIds = IdBatch<kFlatThreads>;
constexpr int kFewPairs = FewIds::kSize * kFlatThreads;

// It leaves each place's row counted from its expert's first.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const Sorting sorting) {
  extern __shared__ int starts[];
  begin_kernel();
  plan_rows<kSortThreads>(sorting, starts, [&](int pair, int expert, int number) {
    if (pair < sorting.pair_count()) sorting.plan.places[pair] = {number, expert};
  });
}

__device__ __forceinline__ void read_rows(const Sorting& sorting, int token, int* rows) {
  const int top_k = sorting.source.top_k();
  for (int slot = threadIdx.x; slot < top_k; slot += kFlatThreads) {
    RowPlace& place = sorting.plan.places[token * top_k + slot];
    const auto [number, expert] = place;
    place.row = rows[slot] = expert < 0 ? -1 : sorting.plan.index[expert] + number;
  }
}

// A pair's row is the number of pairs that sort before it.
__device__ __forceinline__ void count_out_rows(const Sorting& sorting, const FewIds& ids, int token,
                                               int* rows) {
  __shared__ uint4 quads[kFewPairs / 4];
  auto* keys = reinterpret_cast<uint32_t*>(quads);
  constexpr uint32_t kForeign = ~0U;
  ids.for_each(sorting, [&](int pair, int expert) {
    keys[pair] = expert < 0 ? kForeign : expert * kFewPairs + pair;
  });
  __syncthreads();
  const int top_k = sorting.source.top_k();
#pragma unroll 1
  for (int slot = threadIdx.x / 32; slot < top_k; slot += kFlatThreads / 32) {
    const uint32_t key = keys[token * top_k + slot];
    int before = 0;
#pragma unroll 1
    for (int i = threadIdx.x % 32; i * 4 < sorting.pair_count(); i += 32)
      before += (quads[i].x < key) + (quads[i].y < key) + (quads[i].z < key) + (quads[i].w < key);
    before = __reduce_add_sync(~0U, before);
    if (threadIdx.x % 32 != 0) continue;
    const RowPlace place =
        key == kForeign ? RowPlace{} : RowPlace{before, static_cast<int>(key / kFewPairs)};
    sorting.plan.places[token * top_k + slot] = place;
    rows[slot] = place.row;
  }
}

template <bool kIdeal, class FindTargets>
__device__ __forceinline__ float stage_token(const MatrixView& x, int token, const StagedRows& out,
                                             FindTargets find_targets) {
  return stage_row(
      out, 1,
      [&](int column, float(&values)[kChunk]) { load_chunk<kIdeal>(x, token, column, values); },
      find_targets);
}

__device__ __forceinline__ void load_codes(const Fp8View& x, int token, int column,
                                           float (&values)[kChunk]) {
  RawChunk<kChunk / 4> raw{};
  const auto* codes = reinterpret_cast<const char*>(x.codes) + token * x.code_row_stride + column;
  if (column < x.columns && is_aligned(codes, 16)) {
    raw.read<kChunk / 4>(codes);
  } else if (column < x.columns) {
    BS_UNROLL
    for (int i = 0; i < kChunk; ++i)
      raw.words[i / 4] |= uint32_t{static_cast<uint8_t>(codes[i])} << i % 4 * 8;
  }
  BS_UNROLL
  for (int i = 0; i < kChunk; ++i) values[i] = e4m3_to_float(raw.words[i / 4] >> i % 4 * 8);
}

template <bool kIdeal, class FindTargets>
__device__ __forceinline__ void stage_token(const Fp8View& x, int token, const StagedRows& out,
                                            FindTargets find_targets) {
  const bool keeps_scales = out.block_scales != nullptr;
  const float global_scale = load(x.global_scale, token);
  const auto scale_bits = [&](int column) {
    return column < out.columns ? load_scale_bits(x, token, column) : 0;
  };
  const auto load_values = [&](int column, float(&values)[kChunk]) {
    const uint32_t bits = keeps_scales ? 0 : scale_bits(column);
    load_codes(x, token, column, values);
    if (keeps_scales || column >= out.columns) return;
    BS_UNROLL
    for (float& value : values) value *= scale_to_float(x.scale_type, bits) * global_scale;
  };
  uint32_t bits = keeps_scales ? scale_bits(threadIdx.x * x.block_columns) : 0;
  stage_row(out, global_scale, load_values, [&] {
    const auto for_each_target = find_targets();
    for (int block = threadIdx.x; keeps_scales && block < out.blocks(); block += kFlatThreads) {
      for_each_target([&](int row) {
        out.block_scales[row * out.blocks() + block] = scale_to_float(x.scale_type, bits);
      });
      bits = scale_bits((block + kFlatThreads) * x.block_columns);
    }
    return for_each_target;
  });
}

// Where a token's rows come from.
enum class Finding : uint8_t { kMasked, kSorted, kCounted };

// With more registers, a block would keep the first product off its SM.
template <class View, bool kIdeal, Finding kFinding>
__global__ void __maxnreg__(56)
    gather_kernel(const Sorting sorting, const View x, const Steps steps, const StagedRows out,
                  const int token_rows) {
  extern __shared__ int numbers[];  // the experts' starts, or a token's rows
  constexpr bool kIsMasked = kFinding == Finding::kMasked;
  const RowSource& source = sorting.source;
  const int first = static_cast<int>(blockIdx.x) - 1;
  allow_next_kernel();
  if (first < 0 && blockIdx.y == 0 && kFinding != Finding::kSorted)
    plan_rows<kFlatThreads>(sorting, numbers, [](int, int, int) {});
  if (first < 0) return;
  if constexpr (kIdeal && !kIsMasked) prefetch_chunk<true>(x, first, threadIdx.x * kChunk);
  wait_for_prior_kernel();
  const int slots = kIsMasked ? 1 : token_rows;
  const int tokens = kIsMasked ? source.count(blockIdx.y) : source.tokens;
  const FewIds ids(sorting, 0, kFinding == Finding::kCounted ? sorting.pair_count() : 0);
#pragma unroll 1
  for (int token = first; token < tokens; token += gridDim.x - 1) {
    stage_token<kIdeal>(matrix_at(x, steps, kIsMasked ? blockIdx.y : 0), token, out, [&] {
      if constexpr (kFinding == Finding::kSorted) read_rows(sorting, token, numbers);
      if constexpr (kFinding == Finding::kCounted) count_out_rows(sorting, ids, token, numbers);
      if constexpr (!kIsMasked) {
        // Only a shared expert's slot reads this.
        if (threadIdx.x == 0) numbers[source.top_k()] = sorting.pair_count() + token;
        __syncthreads();
      }
      return [&source, slots, token](auto visit) {
#pragma unroll 2
        for (int slot = 0; slot < slots; ++slot) {
          const int row = kIsMasked ? blockIdx.y * source.tokens + token : numbers[slot];
          if (row >= 0) visit(row);
        }
      };
    });
    if (kFinding == Finding::kCounted) break;  // there is a block for each token
  }
}

// A thread takes a pair.
__global__ void __launch_bounds__(kFlatThreads)
    list_kernel(const Sorting sorting, const ListedRows out, float* scales) {
  begin_kernel();
  const int pair = blockIdx.x * kFlatThreads + threadIdx.x;
  if (pair >= sorting.pair_count()) return;
  const auto token = static_cast<int>(sorting.pairs.row(pair));
  const float scale = out.x.scales[token];
  RowPlace& place = sorting.plan.places[pair];
  const auto [number, expert] = place;
  if (expert < 0) return;
  const int row = place.row = sorting.plan.index[expert] + number;
  out.tokens[row] = static_cast<uint16_t>(token);
  scales[row] = scale;
}

// It may run beside the sort, which keeps only one SM busy.
template <class View, bool kIdeal>
__global__ void __launch_bounds__(kFlatThreads)
    stage_tokens_kernel(const View x, const StagedRows out, const bool joins_sort) {
  const int token = blockIdx.x;
  allow_next_kernel();
  joins_sort ? join_prior_kernel() : wait_for_prior_kernel();
  stage_token<kIdeal>(x, token, out, OneRow{token});
  if (token == 0) wait_for_prior_kernel();
}

template <class View, bool kIdeal>
void launch_gather(const Stream& stream, const Sorting& sorting, const View& x, const Steps& steps,
                   const StagedRows& out, int token_rows) {
  const RowSource& source = sorting.source;
  const std::size_t shared_bytes = larger(source.experts, source.top_k() + 1) * sizeof(int);
  auto kernel = source.is_masked ? gather_kernel<View, kIdeal, Finding::kMasked>
                                 : gather_kernel<View, kIdeal, Finding::kCounted>;
  if (sorting.pairs.count > kFewPairs) {
    launch(stream, sort_kernel, {dim3(1), kSortThreads, shared_bytes}, sorting);
    kernel = gather_kernel<View, kIdeal, Finding::kSorted>;
  }
  Grid grid{row_blocks(source, source.tokens), kFlatThreads, shared_bytes};
  ++grid.blocks.x;
  launch(stream, kernel, grid, sorting, x, steps, out, token_rows);
}

}  // namespace

void gather_rows(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
                 int tile_rows, bool adds_shared_rows) {
  const RowSource& source = problem.source;
  const Sorting sorting{source, buffers.plan, {source.tokens, source.top_k()}, tile_rows};
  const int token_rows = source.top_k() + (adds_shared_rows ? 1 : 0);
  const auto* x = std::get_if<MatrixView>(&problem.x);
  if (x == nullptr) {
    launch_gather<Fp8View, false>(stream, sorting, std::get<Fp8View>(problem.x), problem.x_steps,
                                  buffers.x, token_rows);
  } else if (is_ideal(*x) && problem.x_steps.data % 8 == 0) {
    launch_gather<MatrixView, true>(stream, sorting, *x, problem.x_steps, buffers.x, token_rows);
  } else {
    launch_gather<MatrixView, false>(stream, sorting, *x, problem.x_steps, buffers.x, token_rows);
  }
}

void list_rows(const Stream& stream, const MoeProblem& problem, const ExpertBuffers& buffers,
               int tile_rows, const ListedRows& listed) {
  const RowSource& source = problem.source;
  const Sorting sorting{source, buffers.plan, {source.tokens, source.top_k()}, tile_rows};
  launch(stream, sort_kernel, {dim3(1), kSortThreads, source.experts * sizeof(int)}, sorting);
  launch(stream, stage_tokens_kernel<MatrixView, true>, {dim3(source.tokens), kFlatThreads},
         std::get<MatrixView>(problem.x), listed.x, true);
  launch(stream, list_kernel, {dim3(ceil_div(source.rows(), kFlatThreads)), kFlatThreads}, sorting,
         listed, buffers.x.scales);
}

void stage_tokens(const Stream& stream, const MoeProblem& problem, const StagedRows& out) {
  const Grid grid{dim3(problem.source.tokens), kFlatThreads};
  if (const auto* x = std::get_if<MatrixView>(&problem.x)) {
    launch(stream,
           is_ideal(*x) ? stage_tokens_kernel<MatrixView, true>
                        : stage_tokens_kernel<MatrixView, false>,
           grid, *x, out, false);
  } else {
    launch(stream, stage_tokens_kernel<Fp8View, false>, grid, std::get<Fp8View>(problem.x), out,
           false);
  }
}

}  // namespace blockscale::gpu
