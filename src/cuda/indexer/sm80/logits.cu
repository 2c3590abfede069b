// The indexer's general kernel, in plain float32. A block takes a run of one row's keys, a thread
// one key. The row's queries pass through shared memory, some heads at a time.
#include "cuda/indexer/sm80/logits.h"

#include "cuda/device/elementwise.cuh"
#include "cuda/indexer/fill_logits.cuh"

namespace blockscale::gpu::sm80 {
namespace {

using namespace blockscale::indexer;

constexpr int kThreads = kKeySize;
constexpr int kHeads = 8;

__device__ __forceinline__ float score(const Queries& q, int row, const float (&key)[kKeySize]) {
  __shared__ __align__(16) float heads[kHeads][kKeySize];
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < q.weights.columns; first += kHeads) {
    __syncthreads();
    BS_UNROLL
    for (int h = 0; h < kHeads; ++h)
      heads[h][threadIdx.x] = key_value(q.format, head_of(q, row, first + h), threadIdx.x);
    __syncthreads();
#pragma unroll 1
    for (int h = 0; h < kHeads; ++h) {
      float dots[4] = {};
      BS_UNROLL
      for (int i = 0; i < kKeySize; ++i) dots[i % 4] = fmaf(heads[h][i], key[i], dots[i % 4]);
      sum = fmaf(load(q.weights, row, first + h),
                 at_least_zero((dots[0] + dots[1]) + (dots[2] + dots[3])), sum);
    }
  }
  return sum;
}

template <KeyFormat kFormat>
__global__ void __launch_bounds__(kThreads)
    general_logits_kernel(const LogitsProblem problem, const Items runs) {
  begin_kernel();
  const KeySource& keys = problem.keys;
#pragma unroll 1
  for (uint64_t item = blockIdx.x; item < runs.count; item += gridDim.x) {
    const int row = runs.row(item);
    const Range range = problem.ranges.of(row);
    const int skipped = runs.position(item) * kThreads;
    if (skipped >= range.end - range.start) continue;
    const int position = smaller<int>(range.start + skipped + threadIdx.x, range.end - 1);
    const std::int32_t* table = keys.pages_of(row);
    const int page = table == nullptr ? position / kPageKeys : table[position / kPageKeys];
    const KeyPlace place = keys.place(page, position % kPageKeys);
    float key[kKeySize] = {};
    if (keys.has(page)) {
      BS_UNROLL
      for (int i = 0; i < kKeySize; ++i) key[i] = key_value(kFormat, place, i);
    }
    const float sum = score(problem.q, row, key);
    if (position == range.start + skipped + threadIdx.x) {
      problem.out[row * problem.out_stride + position - problem.origin(range)] =
          keys.has(page) ? sum * key_scale(kFormat, place) : -INFINITY;
    }
  }
  fill_unseen(problem);
}

}  // namespace

void logits(const Stream& stream, const LogitsProblem& problem) {
  const Items runs(problem.rows(), ceil_div(problem.columns, kThreads));
  const auto blocks = static_cast<unsigned>(smaller<uint64_t>(runs.count, 1 << 16));
  launch(stream,
         problem.keys.format == KeyFormat::kFp8 ? general_logits_kernel<KeyFormat::kFp8>
                                                : general_logits_kernel<KeyFormat::kMxfp4>,
         {dim3(blocks), kThreads}, problem, runs);
}

}  // namespace blockscale::gpu::sm80
