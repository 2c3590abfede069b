// The logits of ragged tokens on any GPU. A block prepares one token's query in shared memory, and
// takes every n-th 64 of its keys. A warp's 16 keys are mma's A operand, and 8 heads at a time its
// N. Both are bfloat16, which holds every E4M3 value. Keys come word by word, as a cache may be
// aligned to only 4 bytes.
#include "cuda/device/elementwise.cuh"
#include "cuda/indexer/raw_queries.cuh"
#include "cuda/indexer/sm80/logits.h"

namespace blockscale::gpu::sm80 {
namespace {

using namespace blockscale::indexer;

constexpr int kWarpKeys = 16;
constexpr int kThreads = kPageKeys / kWarpKeys * 32;
constexpr int kSteps = kKeySize / kChunk;  // of mma, and also the threads that prepare a head
constexpr int kBlocksPerSm = 8;

struct Storage {
  // Four values each. The spare step keeps the reads of neighbouring heads in different banks.
  uint2 heads[kMaxRawHeads][kSteps + 1][4];
  float weights[kMaxRawHeads];
};

__device__ __forceinline__ void prepare_query(const RaggedLogitsProblem& problem, int token,
                                              Storage& shared) {
  const int step = threadIdx.x % kSteps;
  const float* turns = problem.turns_of(token);
#pragma unroll 1
  for (int head = threadIdx.x / kSteps; head < problem.heads(); head += kThreads / kSteps) {
    const QueryChunk chunk(true, problem.head_of(token, head), turns, step * kChunk);
    const float weight = load(problem.q.weights, token, head);
    float values[kChunk];
    chunk.rotated(values);
    const InputScale scale = query_scale(lanes_max<kSteps>(chunk_amax(values)));
    const uint4 codes = encode_fp8(values, scale.value, scale.inverse);
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
    BS_UNROLL
    for (int i = 0; i < 4; ++i)
      shared.heads[head][step][i] = {widen_e4m3_pair(words[i], 0), widen_e4m3_pair(words[i], 1)};
    if (step == 0) shared.weights[head] = problem.folded(weight, scale.value);
  }
}

// Four lanes share two keys, 8 apart. Returns the logit of the one that bit 0 of the lane names. In
// each step a lane has the same four columns of its keys and of its head, and their order is free.
__device__ __forceinline__ float score(const KeySource& keys, int page, int key, int heads,
                                       const Storage& shared) {
  const int quarter = threadIdx.x % 4;
  uint32_t a[kSteps][4];
  BS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const auto* words = reinterpret_cast<const uint32_t*>(keys.place(page, key + 8 * i).codes);
    BS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t word = words[4 * step + quarter];
      a[step][i] = widen_e4m3_pair(word, 0);
      a[step][2 + i] = widen_e4m3_pair(word, 1);
    }
  }
  const float scale = key_scale(KeyFormat::kFp8, keys.place(page, key + quarter % 2 * 8));
  float sums[2] = {};
#pragma unroll 2
  for (int first = 0; first < heads; first += 8) {
    float dots[4] = {};
    BS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint2 b = shared.heads[first + threadIdx.x % 32 / 4][step][quarter];
      mma_bf16(dots, a[step], b.x, b.y);
    }
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      sums[i / 2] =
          fmaf(shared.weights[first + 2 * quarter + i % 2], at_least_zero(dots[i]), sums[i / 2]);
    }
  }
  const bool is_second = quarter % 2 != 0;
  const float half =
      (is_second ? sums[1] : sums[0]) + __shfl_xor_sync(~0U, is_second ? sums[0] : sums[1], 1);
  return (half + __shfl_xor_sync(~0U, half, 2)) * scale;
}

__global__ void __launch_bounds__(kThreads)
    general_ragged_logits_kernel(const RaggedLogitsProblem problem) {
  __shared__ Storage shared;
  begin_kernel();
  const int row = blockIdx.x;
  const TokenKeys seen = problem.rows.scored_by(load_token(problem.rows, row));
  const int start = blockIdx.y * kPageKeys;
  if (start >= seen.count) return;
  prepare_query(problem, problem.rows.first + row, shared);
  __syncthreads();
  const KeySource& keys = problem.keys;
  const std::int32_t* table = keys.pages_of(seen.request);
  float* out = problem.out + problem.rows.start_of(row);
#pragma unroll 1
  for (int first = start + threadIdx.x / 32 * kWarpKeys; first < seen.count;
       first += gridDim.y * kPageKeys) {
    const int page = table[keys.paging.page_of(first)];
    const int mine = first + threadIdx.x % 32 / 4;
    const float logit = keys.has(page)
                            ? score(keys, page, keys.paging.key_of(mine), problem.heads(), shared)
                            : -INFINITY;
    const int position = mine + threadIdx.x % 2 * 8;
    if (threadIdx.x % 4 < 2 && position < seen.count) out[position] = logit;
  }
}

}  // namespace

void logits(const Stream& stream, const RaggedLogitsProblem& problem) {
  const int rows = problem.rows.count;
  const int row_blocks = ceil_div(kBlocksPerSm * stream.info().sms, rows);
  launch(stream, general_ragged_logits_kernel, {dim3(rows, row_blocks), kThreads}, problem);
}

}  // namespace blockscale::gpu::sm80
