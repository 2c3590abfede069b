// Exact top-k by radix selection on merits, which join a value's rank with its position.
//
// A cluster takes a row. Each pass counts one digit of the merits that still tie with the k-th,
// until few enough can reach it; their number is known, so they cannot overflow. Those go to the
// first block's shared memory, where it finishes alone. A bitmap then puts the winners in order.
// Most rows are read twice.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>
#include <mutex>

#include "cuda/backend.h"
#include "cuda/common/elementwise.cuh"

namespace blockscale::gpu {
namespace {

using namespace blockscale::indexer;

constexpr int kFirstDigitBits = 12;  // the sign, the exponent and three more
constexpr int kDigitBits = 10;
constexpr int kBins = 1 << kFirstDigitBits;
constexpr int kRoom = 6144;      // for candidates
constexpr int kBatch = 16;       // loads that a thread has in flight
constexpr int kSlice = 1 << 14;  // no shorter row is worth a second block
static_assert(kRoom >= kMaxSelected && (32 - kFirstDigitBits) % kDigitBits == 0 &&
              kPositionBits % kDigitBits == 0);

// What is known of the k-th merit: its bits from `shift` up. `above` merits beat those bits, and
// `level` have them.
struct Bar {
  uint64_t bits;
  int shift;
  int above;
  int level;
};

template <int kThreads>
struct Storage {
  alignas(16) uint32_t bins[kBins];  // and later the bitmap
  uint64_t candidates[kRoom];
  typename cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>::TempStorage scan;
  Bar bar;
  int count;
};

// The blocks that share a row.
struct Team {
  int size;
  int rank;

  __device__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  template <class T>
  __device__ T* in_rank(T* local, int other) const {
#if __CUDA_ARCH__ >= 900
    if (other != rank) return cooperative_groups::this_cluster().map_shared_rank(local, other);
#endif
    return local;
  }
};

template <int kThreads>
class Selector {
 public:
  __device__ Selector(Storage<kThreads>& shared, int k) : shared_(shared), k_(k) {}

  // Leaves the candidates with the first block. The bins start as zeros.
  __device__ Bar narrow_down(const Team& team, const float* row, int length) {
    Bar bar{0, 64, 0, length};
    if (length > kRoom) {
      for_each_batch(team, row, length, [&](const uint32_t(&ranks)[kBatch], int) {
        BS_UNROLL
        for (const uint32_t rank : ranks) {
          if (rank != kUnranked) atomicAdd(&shared_.bins[rank >> (32 - kFirstDigitBits)], 1);
        }
      });
      bar = add_digit<kFirstDigitBits>(team, bar);
    }
    while (bar.above + bar.level > kRoom) {
      for_each_batch(team, row, length, [&](const uint32_t(&ranks)[kBatch], int first) {
        BS_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (ranks[i] != kUnranked) count_digit(bar, merit_of(ranks[i], first + i * kThreads));
        }
      });
      bar = add_digit<kDigitBits>(team, bar);
    }
    for_each_batch(team, row, length, [&](const uint32_t(&ranks)[kBatch], int first) {
      collect(team, bar, ranks, first);
    });
    team.sync();
    return bar;
  }

  // Returns a merit that just k of the candidates reach.
  __device__ uint64_t finish(Bar bar) {
    const Team alone{1, 0};
    const int count = shared_.count;
    if (bar.shift == 64) {
      for (int i = threadIdx.x; i < count; i += kThreads)
        atomicAdd(&shared_.bins[shared_.candidates[i] >> (64 - kFirstDigitBits)], 1);
      bar = add_digit<kFirstDigitBits>(alone, bar);
    }
    while (bar.above + bar.level > k_) {
      for (int i = threadIdx.x; i < count; i += kThreads) count_digit(bar, shared_.candidates[i]);
      bar = add_digit<kDigitBits>(alone, bar);
    }
    return bar.bits;
  }

  // Calls write(index, position) for the winners, in ascending order.
  template <class Write>
  __device__ void list(uint64_t least, int length, Write write) {
    constexpr int kWindow = kBins * 32;
    int listed = 0;
    for (int first = 0; first < length; first += kWindow) {
      for (int i = threadIdx.x; i < shared_.count; i += kThreads) {
        const uint64_t merit = shared_.candidates[i];
        const auto place = static_cast<uint32_t>(position_of(merit) - first);
        if (merit >= least && place < kWindow)
          atomicOr(&shared_.bins[place / 32], 1U << place % 32);
      }
      __syncthreads();
      // The threads take even shares of the words in use.
      const int share = ceil_div(smaller(length - first, kWindow), 32 * kThreads);
      uint32_t* words = shared_.bins + threadIdx.x * share;
      int mine = 0;
      for (int w = 0; w < share; ++w) mine += __popc(words[w]);
      int index = 0;
      int total = 0;
      Scan(shared_.scan).ExclusiveSum(mine, index, total);
      for (int w = 0; w < share; ++w) {
        for (uint32_t word = words[w]; word != 0; word &= word - 1)
          write(listed + index++, first + (threadIdx.x * share + w) * 32 + __ffs(word) - 1);
        words[w] = 0;
      }
      listed += total;
      __syncthreads();
    }
  }

 private:
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  // Calls visit(ranks, the position of the first); the others follow kThreads apart. Whole warps
  // take part, and beyond the row they get kUnranked.
  template <class Visit>
  static __device__ void for_each_batch(const Team& team, const float* row, int length,
                                        Visit visit) {
#pragma unroll 1
    for (int start = team.rank * kBatch * kThreads; start < length;
         start += team.size * kBatch * kThreads) {
      const int first = start + threadIdx.x;
      const int left = length - first;
      float values[kBatch];
      BS_UNROLL
      for (int i = 0; i < kBatch; ++i)
        values[i] = i * kThreads < left ? __ldcg(row + first + i * kThreads) : 0;
      uint32_t ranks[kBatch];
      BS_UNROLL
      for (int i = 0; i < kBatch; ++i)
        ranks[i] = i * kThreads < left ? rank_of(values[i]) : kUnranked;
      visit(ranks, first);
    }
  }

  __device__ void count_digit(const Bar& bar, uint64_t merit) {
    const uint64_t digit = (merit ^ bar.bits) >> (bar.shift - kDigitBits);
    if (digit < 1 << kDigitBits) atomicAdd(&shared_.bins[digit], 1);
  }

  // Finds the bin that holds the k-th merit, and clears the bins. Threads start from the top one.
  template <int kBits>
  __device__ Bar add_digit(const Team& team, const Bar& bar) {
    constexpr int kShare = (1 << kBits) / kThreads;
    const int first = (kThreads - 1 - threadIdx.x) * kShare;
    struct alignas(4 * smaller(kShare, 4)) Share {
      int counts[kShare];
    };
    auto* own = reinterpret_cast<Share*>(&shared_.bins[first]);
    team.sync();
    Share share = *own;
    for (int other = 0; other < team.size; ++other) {
      if (other == team.rank) continue;
      const Share part = *team.in_rank(own, other);
      BS_UNROLL
      for (int i = 0; i < kShare; ++i) share.counts[i] += part.counts[i];
    }
    int sum = 0;
    BS_UNROLL
    for (const int count : share.counts) sum += count;
    int above = 0;
    Scan(shared_.scan).ExclusiveSum(sum, above);
    above += bar.above;
    if (above < k_ && k_ <= above + sum) {
      const int shift = bar.shift - kBits;
      BS_UNROLL
      for (int i = kShare - 1; i >= 0; above += share.counts[i--]) {
        if (above < k_)
          shared_.bar = {bar.bits | static_cast<uint64_t>(first + i) << shift, shift, above,
                         share.counts[i]};
      }
    }
    if (team.size > 1) team.sync();
    *own = {};
    __syncthreads();
    return shared_.bar;
  }

  // A warp reserves room for all its candidates at once.
  __device__ void collect(const Team& team, const Bar& bar, const uint32_t (&ranks)[kBatch],
                          int first) {
    const uint64_t least = larger(bar.bits, uint64_t{kUnranked + 1} << 32);
    const auto merit = [&](int i) { return merit_of(ranks[i], first + i * kThreads); };
    int mine = 0;
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) mine += merit(i) >= least;
    int end = mine;
    BS_UNROLL
    for (unsigned distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0U, end, distance);
      if (threadIdx.x % 32 >= distance) end += before;
    }
    Storage<kThreads>& target = *team.in_rank(&shared_, 0);
    int start = 0;
    if (threadIdx.x % 32 == 31 && end > 0) start = atomicAdd(&target.count, end);
    uint64_t* next = target.candidates + __shfl_sync(~0U, start, 31) + end - mine;
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (merit(i) >= least) *next++ = merit(i);
    }
  }

  Storage<kThreads>& shared_;
  int k_;
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    top_k_kernel(const TopKProblem problem, int cluster_shift) {
  extern __shared__ __align__(16) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Storage<kThreads>*>(shared_bytes);
  const int row = blockIdx.x >> cluster_shift;
  const auto k = static_cast<int>(problem.out.k);
  if (threadIdx.x == 0) {
    prefetch_to_l2(problem.ranges.ends + row);
    shared.count = 0;
  }
  for (int i = threadIdx.x; i < kBins; i += kThreads) shared.bins[i] = 0;
  __syncthreads();
  begin_kernel();
  const Range range = problem.ranges.of(row);
  const int length = range.end - range.start;
  const Team team{length > kSlice ? 1 << cluster_shift : 1,
                  static_cast<int>(blockIdx.x) - (row << cluster_shift)};
  if (team.rank >= team.size) return;
  if (length <= k) {
    for (int i = threadIdx.x; i < k; i += kThreads) problem.write(row, i, i < length ? i : -1);
    return;
  }
  Selector<kThreads> selector(shared, k);
  const Bar bar =
      selector.narrow_down(team, problem.logits + row * problem.stride + range.start, length);
  if (team.rank > 0) return;
  selector.list(selector.finish(bar), length,
                [&](int index, int position) { problem.write(row, index, position); });
}

template <int kThreads>
void launch_top_k(const Stream& stream, const TopKProblem& problem, int cluster_shift) {
  static std::array<std::once_flag, kMaxDevices> prepared;
  std::call_once(prepared.at(stream.device()), allow_shared_bytes,
                 reinterpret_cast<const void*>(top_k_kernel<kThreads>), sizeof(Storage<kThreads>));
  launch(stream, top_k_kernel<kThreads>,
         {dim3(problem.rows << cluster_shift), kThreads, sizeof(Storage<kThreads>),
          1 << cluster_shift},
         problem, cluster_shift);
}

}  // namespace

void top_k(const Context& context, const Options& options, const TopKProblem& problem) {
  const Stream stream(context);
  const int sms = stream.info().sms;
  if (problem.rows > sms) return launch_top_k<512>(stream, problem, 0);
  int shift = 0;
  while (uses_hopper_kernels(stream, options) && shift < 3 && problem.rows << (shift + 1) <= sms &&
         problem.ranges.limit > 2 * kSlice << shift) {
    ++shift;
  }
  launch_top_k<1024>(stream, problem, shift);
}

}  // namespace blockscale::gpu
