// Exact top-k by radix selection on merits, which join a value's rank with its position.
//
// A cluster takes a row. Each pass counts one digit of the merits that still tie with the k-th,
// until few enough can reach it; their number is known, so they cannot overflow. Those go to the
// first block's shared memory, where it finishes alone. A bitmap then puts the winners in order.
// Most rows are read twice.
#include <cooperative_groups.h>

#include "core/indexer/ragged.h"
#include "cuda/device/block_scan.cuh"
#include "cuda/device/elementwise.cuh"
#include "cuda/indexer/raw_queries.cuh"

namespace blockscale::gpu {
namespace {

using namespace blockscale::indexer;

constexpr int kFirstDigitBits = 12;  // the sign, the exponent and three more
constexpr int kDigitBits = 10;
constexpr int kBins = 1 << kFirstDigitBits;
constexpr int kRoom = 6144;           // for candidates
constexpr int kBatch = 16;            // loads that a thread has in flight
constexpr int kSlice = 1 << 14;       // no shorter row is worth a second block
constexpr int kLongRow = 2 * kSlice;  // nor is a cluster worth it up to here
static_assert(kRoom >= kMaxSelected && kRoom <= kSlice && kLongRow >= kMaxSelected &&
              (32 - kFirstDigitBits) % kDigitBits == 0 && kPositionBits % kDigitBits == 0);

// What is known of the k-th merit: its bits from `shift` up. `above` merits beat those bits, and
// `level` have them.
struct Bar {
  uint64_t bits;
  int shift;
  int above;
  int level;
};

struct Storage {
  alignas(16) uint32_t bins[kBins];  // and later the bitmap
  uint64_t candidates[kRoom];
  uint32_t warp_sums[32];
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
  __device__ Selector(Storage& shared, int k) : shared_(shared), k_(k) {}

  // Leaves the candidates with the first block. The bins start as zeros.
  __device__ Bar narrow_down(const Team& team, const float* row, int length) {
    Bar bar{0, 64, 0, length};
    if (length <= kRoom) {
      take_all(row, length);
      return add_digit<kFirstDigitBits>(Team{1, 0}, bar);
    }
    for_each_batch(team, row, length, [&](const uint32_t(&ranks)[kBatch], int) {
      BS_UNROLL
      for (const uint32_t rank : ranks) count_first_digit(rank);
    });
    // The lowest bin also counted what lies beyond the row.
    bar = add_digit<kFirstDigitBits>(team, bar);
    bar.level = smaller(bar.level, length - bar.above);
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
    while (bar.above + bar.level > k_) {
#pragma unroll 2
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
#pragma unroll 2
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

#pragma unroll 1
      for (int w = 0; w < share; ++w) mine += __popc(words[w]);
      auto [index, total] = block_scan<kThreads>(mine, shared_.warp_sums);

#pragma unroll 1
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
  // A short row would fill little of a batch.
  __device__ void take_all(const float* row, int length) {
    constexpr int kLoads = 4;
    if (threadIdx.x == 0) shared_.count = length;
#pragma unroll 1
    for (int first = threadIdx.x; first < length; first += kLoads * kThreads) {
      float values[kLoads];
      BS_UNROLL
      for (int i = 0; i < kLoads; ++i)
        values[i] = __ldcg(row + smaller(first + i * kThreads, length - 1));
      BS_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int position = first + i * kThreads;
        if (position >= length) break;
        shared_.candidates[position] = merit_of(rank_of(values[i]), position);
        count_first_digit(rank_of(values[i]));
      }
    }
  }

  // Calls visit(ranks, the position of the first); the others follow kThreads apart. Whole warps
  // take part, and beyond the row they get kUnranked. Each pass turns back from where the last one
  // ended, so its first batch is still in registers, and the next ones in the L2.
  template <class Visit>
  __device__ void for_each_batch(const Team& team, const float* row, int length, Visit visit) {
    constexpr int kSize = kBatch * kThreads;
    if (step_ == 0) {
      start_ = team.rank * kSize;
      step_ = -team.size * kSize;
      if (start_ < length) load(row, length);
    }
    step_ = -step_;
    if (start_ >= length) return;
#pragma unroll 1
    while (true) {
      visit(ranks_, start_ + threadIdx.x);
      if (static_cast<uint32_t>(start_ + step_) >= length) return;
      start_ += step_;
      load(row, length);
    }
  }

  __device__ void load(const float* row, int length) {
    const float* first = row + start_ + threadIdx.x;
    float values[kBatch];
    if (length - start_ >= kBatch * kThreads) {
      BS_UNROLL
      for (int i = 0; i < kBatch; ++i) values[i] = __ldcg(first + i * kThreads);
      BS_UNROLL
      for (int i = 0; i < kBatch; ++i) ranks_[i] = rank_of(values[i]);
      return;
    }
    const int left = length - start_ - threadIdx.x;
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i)
      values[i] = i * kThreads < left ? __ldcg(first + i * kThreads) : 0;
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i)
      ranks_[i] = i * kThreads < left ? rank_of(values[i]) : kUnranked;
  }

  __device__ void count_first_digit(uint32_t rank) {
    atomicAdd(&shared_.bins[rank >> (32 - kFirstDigitBits)], 1);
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
#pragma unroll 1
    for (int step = 1; step < team.size; ++step) {
      const Share part = *team.in_rank(own, team.rank ^ step);
      BS_UNROLL
      for (int i = 0; i < kShare; ++i) share.counts[i] += part.counts[i];
    }
    int sum = 0;
    BS_UNROLL
    for (const int count : share.counts) sum += count;
    int above = bar.above + block_scan<kThreads>(sum, shared_.warp_sums).before;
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
    const uint32_t least = larger(static_cast<uint32_t>(bar.bits >> 32), kUnranked + 1);
    uint32_t kept[kBatch];
    BS_UNROLL
    for (int i = 0; i < kBatch; ++i) kept[i] = ranks[i];
    if (bar.shift < 32) {
      BS_UNROLL
      for (int i = 0; i < kBatch; ++i)
        kept[i] = merit_of(ranks[i], first + i * kThreads) >= bar.bits ? ranks[i] : kUnranked;
    }
    uint32_t mine = 0;
    BS_UNROLL
    for (const uint32_t rank : kept) mine += rank >= least;
    const uint32_t end = warp_scan(mine);
    const auto place = [&](Storage& target) {
      uint32_t next = 0;
      if (threadIdx.x % 32 == 31 && end > 0) next = atomicAdd(&target.count, end);
      next = __shfl_sync(~0U, next, 31) + end - mine;
      BS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (kept[i] >= least) target.candidates[next++] = merit_of(kept[i], first + i * kThreads);
      }
    };
    team.rank == 0 ? place(shared_) : place(*team.in_rank(&shared_, 0));
  }

  Storage& shared_;
  int k_;
  int start_ = 0;  // of the batch that is held
  int step_ = 0;
  uint32_t ranks_[kBatch];
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    top_k_kernel(const TopKProblem problem, int cluster_shift) {
  extern __shared__ __align__(16) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Storage*>(shared_bytes);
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

struct RaggedStorage {
  Storage selection;
  int winners[kMaxSelected];
};

// The host knows only a bound of the lengths, so the choice of a cluster is made again here. The
// winners pass through shared memory, for all threads to share the reads of the page table.
template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    ragged_top_k_kernel(const RaggedTopKProblem problem, int cluster_shift) {
  extern __shared__ __align__(16) uint8_t shared_bytes[];
  Storage& shared = reinterpret_cast<RaggedStorage*>(shared_bytes)->selection;
  int* winners = reinterpret_cast<RaggedStorage*>(shared_bytes)->winners;
  const int row = blockIdx.x >> cluster_shift;
  const int k = problem.rows.k;
  if (threadIdx.x == 0) {
    prefetch_token(problem.rows, row);
    shared.count = 0;
  }
  for (int i = threadIdx.x; i < kBins; i += kThreads) shared.bins[i] = 0;
  __syncthreads();
  begin_kernel();
  const TokenKeys seen = problem.rows.seen_by(load_token(problem.rows, row));
  const Team team{seen.count > kLongRow ? 1 << cluster_shift : 1,
                  static_cast<int>(blockIdx.x) - (row << cluster_shift)};
  if (team.rank >= team.size) return;
  const bool chooses = seen.count > k;
  if (chooses) {
    if (const int key = threadIdx.x * kLineNumbers << problem.page_shift; key < seen.count)
      prefetch_to_l2(problem.page_of(seen, key));
    Selector<kThreads> selector(shared, k);
    const Bar bar =
        selector.narrow_down(team, problem.logits + problem.rows.start_of(row), seen.count);
    if (team.rank > 0) return;
    selector.list(selector.finish(bar), seen.count, [&](int i, int key) { winners[i] = key; });
  }
  for (int i = threadIdx.x; i < k; i += kThreads)
    problem.write(row, seen, i, chooses ? winners[i] : i);
  if (threadIdx.x == 0) problem.write_length(row, seen);
}

// `few` is the kernel of 1024 threads, and `many` that of 512.
template <class Problem>
void launch_top_k(const Target& target, const Problem& problem, int rows, int limit,
                  void (*few)(Problem, int), void (*many)(Problem, int), size_t shared_bytes) {
  const Stream stream(target.context);
  const int sms = stream.info().sms;
  if (rows > sms) return launch(stream, many, {dim3(rows), 512, shared_bytes}, problem, 0);
  int shift = 0;
  while (uses_hopper_kernels(stream, target.options) && shift < 3 && rows << (shift + 1) <= sms &&
         limit > kLongRow << shift) {
    ++shift;
  }
  launch(stream, few, {dim3(rows << shift), 1024, shared_bytes, 1 << shift}, problem, shift);
}

}  // namespace

void run(const Target& target, const TopKProblem& problem) {
  launch_top_k(target, problem, problem.rows, problem.ranges.limit, top_k_kernel<1024>,
               top_k_kernel<512>, sizeof(Storage));
}

void run(const Target& target, const RaggedTopKProblem& problem) {
  launch_top_k(target, problem, problem.rows.count, problem.rows.limit, ragged_top_k_kernel<1024>,
               ragged_top_k_kernel<512>, sizeof(RaggedStorage));
}

}  // namespace blockscale::gpu
