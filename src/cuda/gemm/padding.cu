// Finds the padding around an indexed product, and zeroes it.
#include "cuda/device/chunks.cuh"
#include "cuda/device/elementwise.cuh"
#include "cuda/gemm/padding.h"

namespace blockscale::gpu {
namespace {

constexpr int kValues = 8;

constexpr int kRunWords = kIndexedRun / 32;

// A warp takes a run.
__global__ void __launch_bounds__(kFlatThreads) mark_rows_kernel(const MarkRowsProblem problem) {
  begin_kernel();
  const int lane = threadIdx.x % 32;
  const auto start = static_cast<int>(first_item() / 32) * kIndexedRun;
  if (start >= problem.rows) return;
  int group = problem.groups;
#pragma unroll 8
  for (int each = lane; each < problem.groups; each += 32)
    group = problem.ends[each] > start ? smaller(group, each) : group;
  group = __reduce_min_sync(~0U, group);
  const int end = group < problem.groups ? problem.ends[group] : 0;
  BS_UNROLL
  for (int i = 0; i < kRunWords; ++i) {
    const int row = start + 32 * i + lane;
    if (row < problem.rows) problem.index[row] = row < end ? group : -1;
  }
}

// Bit b of word i stands for row 32 i + b of a run.
struct RunRows {
  uint32_t words[kRunWords] = {};

  __device__ bool any() const { return (words[0] | words[1] | words[2] | words[3]) != 0; }
};

// The product writes some padding too: a tile's first token, and all before its last real one. Such
// rows are `late`, and are zeroed after it.
struct RunPadding {
  RunRows early;
  RunRows late;
};

// A whole warp calls this.
__device__ __forceinline__ RunPadding padding_of(const Groups& groups, int run, Zeros zeros) {
  constexpr uint32_t kTileStarts = 0x01010101;  // indexed tiles have a multiple of 8 tokens
  const int start = run * kIndexedRun;
  const int rows = smaller(groups.tokens - start, kIndexedRun);
  const Segment segment = groups.segment(run, 0);
  const bool has_group = segment.tokens > 0;
  // A tile may reach into the next run.
  bool real_rows_follow =
      run + 1 < groups.segments() && groups.index[start + kIndexedRun] == segment.group;
  RunPadding padding;
  BS_UNROLL
  for (int i = kRunWords - 1; i >= 0; --i) {
    const int row = 32 * i + static_cast<int>(threadIdx.x % 32);
    const uint32_t all = __ballot_sync(~0U, row < rows);
    const uint32_t real = __ballot_sync(~0U, row < rows && groups.index[start + row] >= 0);
    const uint32_t before_real = real_rows_follow ? ~0U : real == 0 ? 0 : ~0U >> __clz(real);
    const uint32_t unused = has_group ? all & ~real : zeros == Zeros::kAll ? all : 0;
    padding.late.words[i] = has_group ? unused & (before_real | kTileStarts) : 0;
    padding.early.words[i] = unused & ~padding.late.words[i];
    real_rows_follow |= real != 0;
  }
  return padding;
}

// Small blocks go to whichever SMs the product leaves free.
constexpr int kRowThreads = 64;
constexpr int kBlockColumns = kRowThreads * kValues;

__device__ __forceinline__ void zero_in_run(const MutableMatrixView& out, const RunRows& rows) {
  constexpr int kStep = kFlatThreads / kRowThreads;
  const float zeros[kValues] = {};
  if (!rows.any()) return;
#pragma unroll 1
  for (int64_t column = blockIdx.y * kBlockColumns + threadIdx.x % kRowThreads * kValues;
       column < out.columns; column += gridDim.y * kBlockColumns) {
    BS_UNROLL
    for (int i = 0; i < kRunWords; ++i) {
#pragma unroll 1
      for (int bit = threadIdx.x / kRowThreads; bit < 32; bit += kStep) {
        if ((rows.words[i] >> bit & 1) != 0)
          store_chunk<false>(out, blockIdx.x * kIndexedRun + 32 * i + bit, column, zeros);
      }
    }
  }
}

// The grid is (runs, slices of columns). The last block always waits for the product, so that
// whatever follows finds both done.
__global__ void __launch_bounds__(kFlatThreads)
    zero_padding_kernel(const Groups groups, const Zeros zeros, const MutableMatrixView out) {
  groups.count > 0 ? join_prior_kernel() : wait_for_prior_kernel();
  allow_next_kernel();
  const RunPadding padding = padding_of(groups, blockIdx.x, zeros);
  zero_in_run(out, padding.early);
  if (padding.late.any() || (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y))
    wait_for_prior_kernel();
  zero_in_run(out, padding.late);
}

}  // namespace

void run(const Target& target, const MarkRowsProblem& problem) {
  const int64_t threads = int64_t{32} * ceil_div(problem.rows, kIndexedRun);
  launch(Stream(target.context), mark_rows_kernel, flat_grid(threads), problem);
}

void zero_padding(const Stream& stream, const ZeroPaddedProblem& problem) {
  const Groups& groups = problem.product.groups;
  const MutableMatrixView& out = problem.product.epilogue.out;
  const auto slices = static_cast<int>(smaller<int64_t>(ceil_div(out.columns, kBlockColumns), 64));
  launch(stream, zero_padding_kernel, {dim3(groups.segments(), slices), kFlatThreads}, groups,
         problem.zeros, out);
}

}  // namespace blockscale::gpu
