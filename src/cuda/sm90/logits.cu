// The indexer's Hopper kernel. One persistent block an SM follows plan::LogitsPlan.
//
// A page of 64 keys is wgmma's A operand, and 64 heads at a time are its N. The four warpgroups
// take an entry's pages in turn, and meet only when it changes. Each loads its next page straight
// into registers, and prefetches later ones into the L2; so there is no loader and no ring. While
// one warpgroup weighs its heads, the others have the tensor cores.
//
// With one tile, memory bounds the kernel; with more than two in 16 bits, the tensor cores do.
#include "cuda/sm90/logits.h"

#include <mutex>

#include "cuda/common/fill_logits.cuh"
#include "cuda/runtime/launch.h"
#include "cuda/sm90/logits_queries.cuh"

namespace blockscale::gpu::sm90 {
namespace {

using namespace blockscale::indexer;

// Every block adds up all entries' work, and finds where its own run starts. All loops have the
// same length in every thread; after others, ptxas would keep nothing in uniform registers.
template <class C>
__device__ __forceinline__ plan::Share find_share(const LogitsParams& params,
                                                  LogitsStorage<C>& shared) {
  const plan::LogitsPlan& plan = params.plan;
  const auto cost_of = [&](int entry) -> uint32_t {
    const plan::RowRun rows = plan.rows_of(entry);
    plan::Span span;
#pragma unroll 2
    for (int i = 0; i < plan.entry_rows; ++i)
      span.include(params.problem.ranges.of(
          smaller(rows.first + smaller(i, rows.count - 1), plan.rows - 1)));
    if (rows.count < 1) return entry < plan.entries ? 1 : 0;
    return span.cost(plan);
  };
  int entry = threadIdx.x * params.thread_entries;
  uint32_t mine = 0;
  const bool has_entries = __any_sync(~0U, entry < plan.entries);
#pragma unroll 1
  for (int i = 0; has_entries && i < params.thread_entries; ++i) mine += cost_of(entry + i);
  uint32_t before = 0;
  uint32_t total = 0;
  CostScan(shared.scan).ExclusiveSum(mine, before, total);
  const uint32_t each = __float2uint_ru(__fmul_ru(__uint2float_ru(total), params.share));
  uint32_t skipped = blockIdx.x * each - before;
  const bool is_mine = skipped < mine;
#pragma unroll 1
  for (int i = 1; i < params.thread_entries && __any_sync(~0U, is_mine); ++i) {
    const uint32_t cost = cost_of(entry);
    if (skipped >= cost) skipped -= cost, ++entry;
  }
  if (is_mine) shared.share = {entry, static_cast<int>(skipped), static_cast<int>(each)};
  __syncthreads();
  return blockIdx.x * each < total ? shared.share : plan::Share{};
}

// A warpgroup's way through its pages of an entry. A thread has a quarter of two keys, 8 apart.
template <class C>
class PageStream {
 public:
  // It loads the first page.
  __device__ PageStream(const LogitsParams& params, plan::RowRun rows, Range pages,
                        int end_position)
      : keys_(params.problem.keys),
        kAhead(params.ahead),
        table_(keys_.table.pages + rows.family * keys_.table.stride),
        index_(pages.start + uniform(threadIdx.x / 128)),
        end_(pages.end),
        end_position_(end_position) {
    const int ahead = page_at(index_ + smaller(lane_index(), kAhead + 1) * kLogitsGroups);
    prefetch_queries<C>(params, rows);
    next_page_ = __shfl_sync(~0U, ahead, 0);
    load(index_);
#pragma unroll 1
    for (int i = 1; i < kAhead; ++i) prefetch(__shfl_sync(~0U, ahead, i));
    next_page_ = __shfl_sync(~0U, ahead, 1);
    far_page_ = __shfl_sync(~0U, ahead, kAhead);
  }

  __device__ bool is_done() const { return __any_sync(~0U, index_ >= end_); }

  // Of the key whose logit this thread gets.
  __device__ int position() const { return index_ * kPageKeys + own_key(); }
  __device__ bool has_page() const { return has_page_; }
  __device__ float scale() const { return scale_; }

  __device__ void decode(uint32_t (&a)[C::kSteps][4]) const {
    BS_UNROLL
    for (int step = 0; step < C::kSteps; ++step) {
      BS_UNROLL
      for (int i = 0; i < 4; ++i) a[step][i] = quarters_[i % 2].operand(2 * step + i / 2);
      pin(a[step]);
    }
  }

  __device__ void advance() {
    index_ += kLogitsGroups;
    load(index_);
    prefetch(far_page_);
    next_page_ = page_at(index_ + kLogitsGroups);
    far_page_ = page_at(index_ + kAhead * kLogitsGroups);
  }

 private:
  static __device__ int key() { return threadIdx.x / 32 % 4 * 16 + lane_index() / 4; }
  static __device__ int own_key() { return key() + threadIdx.x % 2 * 8; }

  __device__ int page_at(int index) const {
    if (index >= end_) return -1;
    return keys_.table.pages == nullptr ? index : table_[index];
  }

  // Unpaged keys are read by many blocks, so they are in the L2 anyway.
  __device__ void prefetch(int page) const {
    const uint32_t byte = threadIdx.x % 128 * 128;
    if (keys_.table.pages != nullptr && keys_.has(page) && byte < page_bytes(C::kKeyFormat))
      prefetch_to_l2(at(keys_.codes + byte, page, keys_.code_page_stride));
  }

  // Strides fit in 32 bits, which saves most of the instructions.
  static __device__ const uint8_t* at(const uint8_t* first, uint32_t index, int64_t stride) {
    return first + uint64_t{index} * static_cast<uint32_t>(stride);
  }

  // Keys beyond the end keep their old values, whose logits go nowhere.
  __device__ void load(int index) {
    has_page_ = keys_.has(next_page_);
    const int count = has_page_ ? end_position_ - index * kPageKeys : 0;
    const uint8_t* codes = at(keys_.codes, next_page_, keys_.code_page_stride);
    const uint8_t* scales = at(keys_.scales, next_page_, keys_.scale_page_stride);
    BS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int mine = key() + 8 * i;
      if (mine < count)
        quarters_[i].load(
            {at(codes, mine, keys_.code_stride), at(scales, mine, keys_.scale_stride)});
    }
    if (C::Key::kIsFp8 && own_key() < count)
      scale_ = __ldcg(reinterpret_cast<const float*>(at(scales, own_key(), keys_.scale_stride)));
  }

  const KeySource& keys_;
  int kAhead;
  const std::int32_t* table_;
  int index_;
  int end_;
  int end_position_;
  int next_page_;
  int far_page_;
  bool has_page_;
  float scale_ = 1;
  typename C::Key quarters_[2];
};

// Adds a tile's weighted heads to sums[its half][the thread's key].
template <class C>
__device__ __forceinline__ void add_tile(const LogitsStorage<C>& shared, int tile,
                                         const uint32_t (&a)[C::kSteps][4], float (&dots)[32],
                                         float (&sums)[2][2]) {
  const uint64_t queries = shared_tile::descriptor(shared_address(shared.queries),
                                                   tile * (sizeof shared.queries[0] / 16));
  wgmma_fence();
  BS_UNROLL
  for (int step = 0; step < C::kSteps; ++step) {
    const uint64_t b = queries + (step / 4 * C::kBoxBytes + step % 4 * 32) / 16;
    if constexpr (C::kOperand == Operand::kE4m3) wgmma_e4m3(dots, a[step], b, step > 0);
    if constexpr (C::kOperand == Operand::kFp16) wgmma_fp16(dots, a[step], b, step > 0);
    if constexpr (C::kOperand == Operand::kBf16) wgmma_bf16(dots, a[step], b, step > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(dots);
  BS_UNROLL
  for (int j = 0; j < 4; ++j) {
    const float4 four = shared.weights[tile][j][threadIdx.x % 4];
    const float weights[4] = {four.x, four.y, four.z, four.w};
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      float& sum = sums[j / 2][i / 2 % 2];
      sum = fmaf(weights[i / 4 * 2 + i % 2], at_least_zero(dots[8 * j + i]), sum);
    }
  }
}

// Of two values, a thread keeps the one that `bit` of its lane names, and gets it from its partner.
__device__ __forceinline__ float trade(float first, float second, int bit) {
  const bool is_second = (threadIdx.x & bit) != 0;
  return (is_second ? second : first) + __shfl_xor_sync(~0U, is_second ? first : second, bit);
}

template <class C>
__device__ __forceinline__ void score_pages(const LogitsParams& params,
                                            const LogitsStorage<C>& shared, int rows,
                                            PageStream<C>& stream) {
  float dots[32] = {};
#pragma unroll 1
  while (!stream.is_done()) {
    uint32_t a[C::kSteps][4];
    stream.decode(a);
    const int position = stream.position();
    const bool has_page = stream.has_page();
    const float scale = stream.scale();
    stream.advance();
    int tile = 0;
    int row = 0;
#pragma unroll 1
    do {
      float sums[2][2] = {};
      int parts = C::kIsPaired ? 1 : params.plan.row_tiles;
#pragma unroll 1
      do {
        add_tile(shared, tile++, a, dots, sums);
      } while (--parts > 0);
      float sum = 0;
      if constexpr (C::kIsPaired) {
        sum = trade(trade(sums[0][0], sums[0][1], 1), trade(sums[1][0], sums[1][1], 1), 2);
      } else {
        sum = trade(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], 1);
        sum += __shfl_xor_sync(~0U, sum, 2);
      }
      const int half = threadIdx.x / 2 % 2;
      const LogitsRow target = shared.rows[C::kIsPaired ? row + half : row];
      store_if((C::kIsPaired || half == 0) &&
                   static_cast<uint32_t>(position - target.start) < target.count,
               target.out + position, has_page ? sum * scale : -INFINITY);
    } while ((row += C::kIsPaired ? 2 : 1) < rows);
  }
}

// Small arrays that the first loads depend on. One warp of each block brings a part.
__device__ __forceinline__ void prefetch_indices(const LogitsProblem& problem) {
  const int64_t entry = (blockIdx.x * 32 + lane_index()) * 32;
  const BlockTable& table = problem.keys.table;
  if (threadIdx.x < 32 && entry < problem.rows()) prefetch_to_l2(problem.ranges.ends + entry);
  if (threadIdx.x / 32 != 1 || table.pages == nullptr) return;
  const int64_t entries = problem.keys.pages_of(problem.rows() - 1) + table.width - table.pages;
  if (entry < entries && entries <= gridDim.x * 32 * 32) prefetch_to_l2(table.pages + entry);
}

template <class C>
__global__ void __maxnreg__(128) logits_kernel(const __grid_constant__ LogitsParams params) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<LogitsStorage<C>*>(shared_bytes);
  prefetch_indices(params.problem);
  wait_for_prior_kernel();
  allow_next_kernel();
  plan::Share share = find_share(params, shared);
  share = {uniform(share.entry), uniform(share.skipped), uniform(share.left)};
#pragma unroll 1
  while (__any_sync(~0U, share.left > 0 && share.entry < params.plan.entries)) {
    const plan::RowRun rows = params.plan.rows_of(share.entry);
    const Range range =
        lane_index() < rows.count ? params.problem.ranges.of(rows.first + lane_index()) : Range{};
    plan::Span span;
    span.include(range);
    span = {__reduce_min_sync(~0U, span.start), __reduce_max_sync(~0U, span.end)};
    const Range pages = share.take(params.plan, span);
    if (__any_sync(~0U, pages.start >= pages.end)) continue;
    PageStream<C> stream(params, rows, pages, span.end);
    stage_queries(params, shared, rows, range);
    if (share.left > 0) prefetch_queries<C>(params, params.plan.rows_of(share.entry));
    score_pages(params, shared, rows.count, stream);
  }
  fill_unseen(params.problem);
}

template <class C>
void launch_as(const Stream& stream, int blocks, const LogitsParams& params) {
  static std::array<std::once_flag, kMaxDevices> prepared;
  std::call_once(prepared.at(stream.device()), allow_shared_bytes,
                 reinterpret_cast<const void*>(logits_kernel<C>), sizeof(LogitsStorage<C>));
  launch(stream, logits_kernel<C>, {dim3(blocks), kLogitsThreads, sizeof(LogitsStorage<C>)},
         params);
}

template <Operand kOperand, KeyFormat kFormat>
void launch_logits(const Stream& stream, int blocks, const LogitsParams& params) {
  (params.plan.is_paired
       ? launch_as<LogitsConfig<kOperand, kFormat, true>>
       : launch_as<LogitsConfig<kOperand, kFormat, false>>)(stream, blocks, params);
}

}  // namespace

bool takes(const LogitsProblem& problem) {
  const KeySource& keys = problem.keys;
  const Queries& q = problem.q;
  const plan::LogitsPlan plan(problem);
  const int64_t most_work =
      plan.entries * (ceil_div(int64_t{problem.ranges.limit}, kPageKeys) + plan.start_cost);
  return is_aligned(keys.codes, 16) && is_aligned(q.codes, 16) &&
         (keys.code_page_stride | keys.code_stride | q.row_stride | q.head_stride) % 16 == 0 &&
         larger(keys.code_page_stride, keys.scale_page_stride) < kMaxDimension &&
         most_work < kMaxDimension;
}

void logits(const Stream& stream, const Options& options, const LogitsProblem& problem) {
  plan::LogitsPlan plan(problem);
  auto knob = [](const char* name, int other) {
    const char* v = std::getenv(name);
    return v && *v ? std::atoi(v) : other;
  };
  plan.start_cost = knob("KB", plan.start_cost);
  const int blocks = usable_sms(stream, options);
  const LogitsParams params{problem, plan, ceil_div(plan.entries, kLogitsThreads),
                            std::nextafter(1.0F / static_cast<float>(blocks), 2.0F), knob("KA", 3)};
  auto* run = problem.precision == Precision::kFast
                  ? launch_logits<Operand::kE4m3, KeyFormat::kFp8>
                  : launch_logits<Operand::kFp16, KeyFormat::kFp8>;
  if (problem.q.format == KeyFormat::kMxfp4) run = launch_logits<Operand::kBf16, KeyFormat::kFp8>;
  if (problem.keys.format == KeyFormat::kMxfp4)
    run = launch_logits<Operand::kBf16, KeyFormat::kMxfp4>;
  run(stream, blocks, params);
}

}  // namespace blockscale::gpu::sm90
