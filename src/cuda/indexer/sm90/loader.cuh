// A loader warp of the logits kernel. It feeds one warpgroup, and runs ahead of it into the next
// entry. Codes come by TMA; scales, which may have any stride, come word by word.
#pragma once

#include "cuda/indexer/sm90/config.cuh"

namespace blockscale::gpu::sm90 {

template <class C>
class PageLoader {
 public:
  static constexpr int kArrivals = 1 + kWarpThreads;

  __device__ PageLoader(const LogitsParams& params, LogitsStorage<C>& shared, int warpgroup)
      : params_(params),
        shared_(shared),
        policy_(l2_policy(params.eviction)),
        warpgroup_(warpgroup),
        turn_(warpgroup) {}

  __device__ __forceinline__ void load(int family, indexer::Range pages) {
    if (params_.problem.keys.paging.keys() == indexer::kPageKeys) {
      load_in_parts<1>(family, pages);
    } else {
      load_in_parts<2>(family, pages);
    }
  }

 private:
  // A part is a page of the cache. Each lane looks one up.
  template <int kParts>
  __device__ __forceinline__ void load_in_parts(int family, indexer::Range pages) {
    const indexer::BlockTable& table = params_.problem.keys.table;
    const auto lanes_page = [&](int first) {
      const int index = first + lane_index() / kParts * C::kWarpgroups;
      if (table.pages == nullptr || index >= pages.end) return index;
      const int entry = index * kParts + lane_index() % kParts;
      if (kParts > 1 && entry >= static_cast<int>(table.width)) return -1;
      return table.pages[family * table.stride + entry];
    };
    int index = pages.start + turn_;
    int coming = lanes_page(index);
#pragma unroll 1
    while (index < pages.end) {
      const int mine = coming;
      coming = lanes_page(index + kWarpThreads / kParts * C::kWarpgroups);
#pragma unroll 1
      for (int lane = 0; lane < kWarpThreads && index < pages.end;
           lane += kParts, index += C::kWarpgroups) {
        const int page = __shfl_sync(~0U, mine, lane);
        if constexpr (kParts == 1) {
          load_page(page);
        } else {
          load_halves({page, __shfl_sync(~0U, mine, lane + 1)});
        }
        let_queries_pass();
      }
    }
    turn_ = index - pages.end;
  }

  __device__ void let_queries_pass() {
    if (++loaded_ == C::kPages) shared_.first_queries.wait_until_full({});
  }

  // TMA gives zeros for what lies outside the keys.
  __device__ __forceinline__ void load_page(int page) {
    const indexer::KeySource& keys = params_.problem.keys;
    const bool is_paged = keys.table.pages != nullptr;
    const bool exists = keys.has(page);
    const int first_row = is_paged ? 0 : page * indexer::kPageKeys;
    const int count = is_paged ? indexer::kPageKeys : params_.problem.ranges.limit - first_row;
    const uint8_t* scales = keys.place(page, lane_index()).scales;
    auto& ring = shared_.rings[warpgroup_];
    auto& notes = shared_.notes[warpgroup_][at_.slot];
    uint64_t* barrier = &ring.full[at_.slot];
    ring.wait_until_empty(at_);
    if (elect_one()) {
      notes.exists[0] = notes.exists[1] = exists;
      arrive_expecting(barrier, sizeof shared_.codes[0][0]);
      load_box(shared_.codes[warpgroup_][at_.slot], params_.codes,
               {0, first_row, is_paged ? (exists ? page : keys.pages) : 0}, barrier, policy_);
    }
    BS_UNROLL
    for (int first = 0; first < indexer::kPageKeys; first += kWarpThreads) {
      const int key = first + lane_index();
      if (exists && key < count) copy_word(&notes.scales[key], scales + first * keys.scale_stride);
    }
    arrive_after_words(barrier);
    at_.advance();
  }

  __device__ __forceinline__ void load_halves(const int (&pages)[2]) {
    constexpr int kKeys = indexer::kShortPageKeys;
    static_assert(kKeys == kWarpThreads);
    const indexer::KeySource& keys = params_.problem.keys;
    auto& ring = shared_.rings[warpgroup_];
    auto& notes = shared_.notes[warpgroup_][at_.slot];
    uint64_t* barrier = &ring.full[at_.slot];
    ring.wait_until_empty(at_);
    if (elect_one()) {
      notes.exists[0] = keys.has(pages[0]), notes.exists[1] = keys.has(pages[1]);
      arrive_expecting(barrier, sizeof shared_.codes[0][0]);
      BS_UNROLL
      for (int half = 0; half < 2; ++half) {
        load_box(shared_.codes[warpgroup_][at_.slot] + half * kKeys * C::kKeyBytes, params_.codes,
                 {0, 0, keys.has(pages[half]) ? pages[half] : keys.pages}, barrier, policy_);
      }
    }
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (keys.has(pages[half]))
        copy_word(&notes.scales[half * kKeys + lane_index()],
                  keys.place(pages[half], lane_index()).scales);
    }
    arrive_after_words(barrier);
    at_.advance();
  }

  const LogitsParams& params_;
  LogitsStorage<C>& shared_;
  uint64_t policy_;
  int warpgroup_;
  int turn_;  // pages that other warpgroups take first
  RingPosition<C::kDepth> at_;
  int loaded_ = 0;
};

// Every warp calls this, and a barrier of the block follows.
template <class C>
__device__ __forceinline__ void prepare_loads(const LogitsParams& params, LogitsStorage<C>& shared,
                                              int warp) {
  if (warp == 4 * C::kWarpgroups && elect_one()) prefetch_tensor_map(params.codes);
  if (warp >= 4 && warp < 4 + C::kWarpgroups) {
    shared.rings[warp - 4].initialize(PageLoader<C>::kArrivals, 4 * kWarpThreads);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
  if (warp == 4 + C::kWarpgroups) shared.first_queries.initialize(C::kScorers, 1);
}

}  // namespace blockscale::gpu::sm90
