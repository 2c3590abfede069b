// The indexer's logits on any GPU. A block takes a run of one row's keys, and holds that row's
// queries in shared memory, 64 heads at a time. A warp's 32 keys go from global memory straight
// into registers, as mma's A operand, and 8 heads at a time are its N. Both are bfloat16, which
// holds every value of either format. The next keys are on their way meanwhile.
//
// The order of a sum's terms is free, so a lane has 32 neighbouring columns of its keys and heads.
#include "cuda/indexer/sm80/logits.h"

#include "cuda/device/elementwise.cuh"
#include "cuda/device/pairs.cuh"
#include "cuda/indexer/fill_logits.cuh"

namespace blockscale::gpu::sm80 {
namespace {

using namespace blockscale::indexer;

constexpr int kWarps = 4;
constexpr int kBlocksPerSm = 3;
constexpr int kHeads = 64;
constexpr int kWarpKeys = kShortPageKeys;  // so they lie in one page
constexpr int kRoundKeys = kWarps * kWarpKeys;
constexpr int kLaneColumns = kKeySize / 4;

struct Storage {
  uint4 heads[kHeads / 8][kLaneColumns / 8][32];  // as the lanes read them
  float2 weights[kHeads / 2];
};

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

__device__ __noinline__ uint4 load_unaligned(const uint8_t* bytes) {
  uint32_t words[4] = {};
  BS_UNROLL
  for (int i = 0; i < 16; ++i) words[i / 4] |= uint32_t{bytes[i]} << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

// A lane's columns of one key or head, as memory has them.
struct Quarter {
  uint4 codes[2] = {};
  uint32_t scale = 0;

  __device__ static Quarter of(KeyFormat format, const KeyPlace<Access::kRead>& place,
                               bool are_aligned) {
    const auto load = [&](int byte) {
      const uint8_t* codes = place.codes + byte;
      return are_aligned ? *reinterpret_cast<const uint4*>(codes) : load_unaligned(codes);
    };
    const int number = lane() % 4;
    if (format == KeyFormat::kFp8) return {{load(32 * number), load(32 * number + 16)}};
    return {{load(16 * number)}, place.scales[number]};
  }

  __device__ uint32_t word(int i) const {
    const uint4& four = codes[i / 4];
    return i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
  }

  __device__ bool has_e4m3_nan() const {
    uint32_t marks = 0;
    BS_UNROLL
    for (int i = 0; i < kLaneColumns / 4; ++i) marks |= nan_marks(word(i));
    return (marks & 0x80808080) != 0;
  }

  // Pair i of each eight columns has their values i and i + 4. Without kKeepsNan, which takes twice
  // the instructions, E4M3's becomes 480.
  template <bool kKeepsNan = true>
  __device__ uint32_t pair(KeyFormat format, int index) const {
    const int eight = index / 4;
    const int i = index % 4;
    if (format == KeyFormat::kFp8) {
      if (kKeepsNan)
        return widen_high_e4m3(
            __byte_perm(word(2 * eight), word(2 * eight + 1), 0x4400 + 0x1111 * i));
      return widen_signed_e4m3(pick_signed_bytes(word(2 * eight), word(2 * eight + 1), i, 4 + i));
    }
    const uint32_t small = (word(eight) >> 4 * i & 0x000F000F) * 0x1040 & slab::kCodeBits;
    const __nv_bfloat162 values = __hmul2(
        __hmul2(reinterpret_cast<const __nv_bfloat162&>(small), __float2bfloat162_rn(0x1p126F)),
        __float2bfloat162_rn(e8m0_to_float(static_cast<uint8_t>(scale))));
    return reinterpret_cast<const uint32_t&>(values);
  }
};

__device__ __forceinline__ void stage_heads(const Queries& q, int row, int first, int count,
                                            Storage& shared) {
  __syncthreads();
#pragma unroll 2
  for (int octet = threadIdx.x / 32; octet < count / 8; octet += kWarps) {
    const KeyPlace place = head_of(q, row, first + 8 * octet + lane() / 4);
    const Quarter mine = Quarter::of(q.format, place, is_aligned(place.codes, 16));
    BS_UNROLL
    for (int i = 0; i < kLaneColumns / 2; i += 4) {
      shared.heads[octet][i / 4][lane()] = {mine.pair(q.format, i), mine.pair(q.format, i + 1),
                                            mine.pair(q.format, i + 2), mine.pair(q.format, i + 3)};
    }
  }
  if (threadIdx.x < count)
    reinterpret_cast<float*>(shared.weights)[threadIdx.x] =
        load(q.weights, row, first + threadIdx.x);
  __syncthreads();
}

// A warp's keys from a multiple of 32 on. A lane has quarters of keys lane / 4 + 8 i, and is to
// store the logit of the one with i = lane % 4.
template <KeyFormat kFormat>
struct WarpKeys {
  Quarter quarters[4] = {};
  float scale = 0;
  bool has_page = false;

  // Keys outside the range may not exist.
  __device__ static WarpKeys of(const KeySource& keys, int page, int first, Range range,
                                bool are_aligned) {
    WarpKeys mine;
    mine.has_page = keys.has(page);
    if (!mine.has_page) return mine;
    const auto place = [&](int i) {
      const int position = smaller(larger(first + lane() / 4 + 8 * i, range.start), range.end - 1);
      return keys.place(page, keys.paging.key_of(position));
    };
    BS_UNROLL
    for (int i = 0; i < 4; ++i) mine.quarters[i] = Quarter::of(kFormat, place(i), are_aligned);
    mine.scale = key_scale(kFormat, place(lane() % 4));
    return mine;
  }
};

// The same keys as mma's operand.
struct DecodedKeys {
  uint32_t a[2][kLaneColumns / 4][4];
  float sums[4] = {};
  float scale;
  bool has_page;

  template <KeyFormat kFormat>
  __device__ explicit DecodedKeys(const WarpKeys<kFormat>& keys)
      : scale(keys.scale), has_page(keys.has_page) {
    BS_UNROLL
    for (int n = 0; n < 2 * kLaneColumns; ++n) {
      const int band = n / kLaneColumns;
      const int step = n % kLaneColumns / 4;
      a[band][step][n % 4] =
          keys.quarters[2 * band + n % 2].template pair<false>(kFormat, 2 * step + n % 4 / 2);
    }
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (kFormat == KeyFormat::kFp8 && keys.quarters[i].has_e4m3_nan()) sums[i] = NAN;
    }
  }

  __device__ float weigh(const Storage& shared, int heads) {
#pragma unroll 2
    for (int octet = 0; octet < heads / 8; ++octet) {
      float dots[2][4] = {};
      BS_UNROLL
      for (int i = 0; i < kLaneColumns / 8; ++i) {
        const uint4 b = shared.heads[octet][i][lane()];
        BS_UNROLL
        for (int n = 0; n < 4; ++n)
          mma_bf16(dots[n % 2], a[n % 2][2 * i + n / 2], n < 2 ? b.x : b.z, n < 2 ? b.y : b.w);
      }
      const float2 weights = shared.weights[4 * octet + lane() % 4];
      BS_UNROLL
      for (int n = 0; n < 8; ++n) {
        sums[n / 2] = fmaf(n % 2 == 0 ? weights.x : weights.y, at_least_zero(dots[n / 4][n % 4]),
                           sums[n / 2]);
      }
    }
    const auto trade = [](float first, float second, int bit) {
      const bool is_second = (lane() & bit) != 0;
      return (is_second ? second : first) + __shfl_xor_sync(~0U, is_second ? first : second, bit);
    };
    return trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2);
  }
};

// Sums over earlier heads wait in the output.
template <KeyFormat kFormat>
__device__ __forceinline__ void score_run(const LogitsProblem& problem, int row, Range range,
                                          Range run, bool are_aligned, Storage& shared) {
  const std::int32_t* table = problem.keys.pages_of(row);
  const auto page_of = [&](int position) {
    const int index = problem.keys.paging.page_of(smaller(position, run.end - 1));
    return table == nullptr ? index : table[index];
  };
  float* out = problem.out + row * problem.out_stride - problem.origin(range);
#pragma unroll 1
  for (int head = 0; head < problem.heads(); head += kHeads) {
    const int heads = smaller(problem.heads() - head, kHeads);
    int first = run.start + threadIdx.x / 32 * kWarpKeys;
    const auto fetch = [&](int page, int from) {
      return WarpKeys<kFormat>::of(problem.keys, from < run.end ? page : -1, from, range,
                                   are_aligned);
    };
    int page = page_of(first + kRoundKeys);
    auto next = fetch(page_of(first), first);
    stage_heads(problem.q, row, head, heads, shared);
#pragma unroll 1
    for (; first < run.end; first += kRoundKeys) {
      DecodedKeys keys(next);
      next = fetch(page, first + kRoundKeys);
      page = page_of(first + 2 * kRoundKeys);
      float sum = keys.weigh(shared, heads);
      const int position = first + lane() / 4 + lane() % 4 * 8;
      if (position < range.start || position >= range.end) continue;
      if (head > 0) sum += out[position];
      if (head + heads == problem.heads()) sum = keys.has_page ? sum * keys.scale : -INFINITY;
      out[position] = sum;
    }
  }
}

// A row's rounds of keys go to its `runs` in equal shares.
template <KeyFormat kFormat>
__global__ void __launch_bounds__(kWarps * 32, kBlocksPerSm)
    general_logits_kernel(const __grid_constant__ LogitsProblem problem, const Items runs,
                          const int row_runs, const bool are_aligned) {
  __shared__ Storage shared;
  begin_kernel();
#pragma unroll 1
  for (uint64_t item = blockIdx.x; item < runs.count; item += gridDim.x) {
    const int row = runs.row(item);
    const Range range = problem.ranges.of(row);
    const int origin = range.start & -kWarpKeys;
    const int share = ceil_div(ceil_div(range.end - origin, kRoundKeys), row_runs) * kRoundKeys;
    const int start = origin + static_cast<int>(runs.position(item)) * share;
    if (range.start == range.end || start >= range.end) continue;
    score_run<kFormat>(problem, row, range, {start, start + smaller(share, range.end - start)},
                       are_aligned, shared);
  }
  fill_unseen(problem);
}

}  // namespace

void logits(const Stream& stream, const LogitsProblem& problem) {
  constexpr int kLongestRun = 8192;  // so that one long row among short ones still spreads
  const KeySource& keys = problem.keys;
  const int even = larger(kBlocksPerSm * stream.info().sms / problem.rows(), 1);
  const int row_runs = smaller(round_up(ceil_div(problem.columns, kLongestRun), even),
                               ceil_div(problem.columns, kRoundKeys));
  const Items runs(problem.rows(), row_runs);
  const auto blocks = static_cast<unsigned>(smaller<uint64_t>(runs.count, 1 << 16));
  launch(stream,
         keys.format == KeyFormat::kFp8 ? general_logits_kernel<KeyFormat::kFp8>
                                        : general_logits_kernel<KeyFormat::kMxfp4>,
         {.blocks = dim3(blocks), .threads = kWarps * 32, .needs_l1 = true}, problem, runs,
         row_runs,
         is_aligned(keys.codes, 16) && (keys.code_page_stride | keys.code_stride) % 16 == 0);
}

}  // namespace blockscale::gpu::sm80
