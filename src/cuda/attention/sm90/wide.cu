// Attention for 64 heads a block, which are the rows of wgmma.
//
// Two warpgroups of producers fill a ring of two tiles of 64 entries. The scorer multiplies the
// queries by a tile, and leaves the softmax's weights in shared memory. Then it sums the first half
// of the columns, and a second consumer the other half. Once both have released the tile, the
// weights are free too.
//
// Unless a cluster splits a token, blocks persist: the next queries and tiles arrive while a result
// is stored. Tensor cores and shared memory bound a large call together.
#include "cuda/attention/sm90/wide_producer.cuh"
#include "cuda/attention/sm90/wide_query.cuh"
#include "cuda/attention/sm90/wide_results.cuh"

namespace blockscale::gpu::sm90 {
namespace {

constexpr int kConsumerThreads = kConsumerWarps * kWarpThreads;
constexpr int kThreads = kConsumerThreads + kProducerThreads;
constexpr int kHalfColumns = attention::kEntrySize / 2;
constexpr int kStripSteps = shared_tile::kRowBytes / kStepBytes;

__device__ __forceinline__ void wait_for_phase(uint64_t& barrier, uint32_t phase) {
  while (!cuda::ptx::mbarrier_try_wait_parity(&barrier, phase)) {
  }
}

// A thread has two heads, 8 apart, and of each 8 columns the pair lane % 4.
template <bool kIsScorer>
class WideConsumer {
 public:
  __device__ WideConsumer(const AttentionParams& params, WideMemory& memory, int warp)
      : params_(params), problem_(params.problem), memory_(memory), warp_(warp) {}

  __device__ void run() {
    const auto request = [&](int token) {
      WideQuery(problem_, memory_, warp_).request({params_, token, kWideHeads});
    };
    request(first_token());
    Rotation rotation(params_, Facts(Facts::address(params_, first_token())));
    for (int token = first_token(), turn = 0;; token += token_step(), ++turn) {
      const int next = token + token_step();
      const bool has_next = next < problem_.token_count;
      if (has_next && !kIsScorer) {
        if (warp_ == kConsumerWarps - 1) prefetch_lists(params_, next);
        prefetch_query(problem_, {params_, next, kWideHeads}, threadIdx.x % kWarpgroupThreads);
      }
      WideQuery(problem_, memory_, warp_).publish(rotation);
      if (kIsScorer) wait_for_phase(memory_.query_is_ready, turn % 2);
      float sums[kHalfColumns / 2] = {};
      attend(token, sums);
      const Unit unit(params_, token, kWideHeads);
      if (params_.splits > 1) return join(unit, sums, rotation);
      if (has_next) request(next);
      const Facts facts(has_next ? Facts::address(params_, next) : nullptr);
      normalize(sums, rotation);
      rotation = Rotation(params_, facts);
      store(unit, sums);
      if (!has_next) return;
    }
  }

 private:
  using Sums = float[kHalfColumns / 2];
  static constexpr int kFirstColumn = kIsScorer ? 0 : kHalfColumns;

  __device__ int first_row() const { return warp_ % (kConsumerWarps / 2) * 16; }
  __device__ int row(int half) const { return first_row() + 8 * half + lane_index() / 4; }

  static __device__ uint64_t descriptor(const Strip& strip) {
    return shared_tile::descriptor(shared_address(&strip), 0);
  }

  __device__ void attend(int token, Sums& sums) {
    if constexpr (kIsScorer) {
      BS_UNROLL
      for (int half = 0; half < 2; ++half) {
        softmax_[half] = {};
        sinks_[half] = ask_sink(problem_, Unit(params_, token, kWideHeads).first_head + row(half));
      }
    }
    for (bool is_last = false; !is_last; ++tiles_) {
      const auto at = RingPosition<kWideStages>::after(tiles_);
      memory_.ring.wait_until_full(at);
      is_last = uniform(memory_.headers[at.slot].is_last) != 0;
      if constexpr (kIsScorer) {
        uint32_t weights[kStripSteps][4];
        score(at.slot, is_last, weights);
        rescale(sums);
        add_entries(at.slot, weights, sums);
      } else {
        const auto& factors = memory_.headers[at.slot].factors;
        wait_for_phase(memory_.decays_are_ready[at.slot], at.phase);
        BS_UNROLL
        for (int half = 0; half < 2; ++half) factors_[half].decay = factors[row(half)].decay;
        // The branch keeps this before the next wait, beside the scorer's exponentials.
        if (__any_sync(~0U, factors_[0].decay != 1 || factors_[1].decay != 1) != 0) rescale(sums);
        wait_for_phase(memory_.weights_are_ready, tiles_ % 2);
        BS_UNROLL
        for (int half = 0; half < 2; ++half)
          factors_[half].normalizer = factors[row(half)].normalizer;
        // On this side, the fence is not in the scorer's way.
        cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
        uint64_t weights[kStripSteps];
        BS_UNROLL
        for (int step = 0; step < kStripSteps; ++step)
          weights[step] = descriptor(memory_.weights) + step * kStepBytes / 16;
        add_entries(at.slot, weights, sums);
      }
      memory_.ring.mark_empty(at);
    }
  }

  __device__ void score(int stage, bool is_last, uint32_t (&weights)[kStripSteps][4]) {
    const auto gaps = reinterpret_cast<const uint2&>(memory_.headers[stage].has_gaps);
    float products[kTileEntries / 2];
    const uint64_t query = descriptor(memory_.operands.query[0]);
    const uint64_t entries = descriptor(memory_.operands.entries[stage][0]);
    wgmma_fence();
    BS_UNROLL
    for (int step = 0; step < kStrips * kStripSteps; ++step) {
      const int offset =
          (step / kStripSteps * sizeof(Strip) + step % kStripSteps * kStepBytes) / 16;
      wgmma_bf16(products, query + offset, entries + offset, step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(products);

    const int lane = lane_index();
    const auto* caps = reinterpret_cast<const float2*>(memory_.headers[stage].caps) + lane % 4;
    auto& factors = memory_.headers[stage].factors;
    float scores[2][kTileEntries / 4];
    BS_UNROLL
    for (int i = 0; i < kTileEntries / 2; ++i)
      scores[i / 2 % 2][i / 4 * 2 + i % 2] = products[i] * params_.log2_scale;
    if (__any_sync(~0U, (gaps.x | gaps.y) != 0) != 0) {
      BS_UNROLL
      for (int i = 0; i < kTileEntries / 2; ++i) {
        const float2 cap = caps[i / 4 * 4];
        float& score = scores[i / 2 % 2][i / 4 * 2 + i % 2];
        score = fminf(score, i % 2 == 0 ? cap.x : cap.y);
      }
    }
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      factors_[half].decay = softmax_[half].raise(scores[half]);
      if (lane % 4 == 0) factors[row(half)].decay = factors_[half].decay;
    }
    cuda::ptx::mbarrier_arrive(&memory_.decays_are_ready[stage]);
    wait_for_last_tile();
    BS_UNROLL
    for (int half = 0; half < 2; ++half) softmax_[half].weigh(scores[half]);
    BS_UNROLL
    for (int step = 0; step < kStripSteps; ++step) {
      uint32_t(&pairs)[4] = weights[step];
      BS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* two = &scores[i % 2][4 * step + i / 2 * 2];
        pairs[i] = bf16_pair(two[0], two[1]);
      }
      store_matrices(&memory_.weights.chunk(first_row() + lane % 16, 2 * step + lane / 16), pairs);
    }
    if (is_last) {
      BS_UNROLL
      for (int half = 0; half < 2; ++half) {
        softmax_[half].sum = sum_over<4>(softmax_[half].sum);
        factors_[half].normalizer = totals(half).normalizer(sinks_[half]);
        if (lane % 4 == 0) factors[row(half)].normalizer = factors_[half].normalizer;
      }
    }
    cuda::ptx::mbarrier_arrive(&memory_.weights_are_ready);
  }

  __device__ Totals totals(int half) const { return {softmax_[half].maximum, softmax_[half].sum}; }

  // Until both consumers have released the tile before the present one.
  __device__ void wait_for_last_tile() {
    memory_.ring.wait_until_empty(RingPosition<kWideStages>::after(tiles_ - 1 + kWideStages));
  }

  __device__ void rescale(Sums& sums) const {
    BS_UNROLL
    for (int i = 0; i < kHalfColumns / 2; ++i) sums[i] *= factors_[i / 2 % 2].decay;
  }

  // A step's weights are registers, or a descriptor.
  template <class Weights>
  __device__ void add_entries(int stage, const Weights (&weights)[kStripSteps], Sums& sums) const {
    // With B transposed, the field at bit 16 is the distance between its strips.
    constexpr uint64_t kStripDistance = uint64_t{sizeof(Strip) / 16 - 1} << 16;
    constexpr int kStepEntries = 16;
    const uint64_t entries =
        descriptor(memory_.operands.entries[stage][kIsScorer ? 0 : kStrips / 2]) + kStripDistance;
    pin(sums);
    wgmma_fence();
    BS_UNROLL
    for (int i = 0; i < 2 * kStripSteps; ++i) {
      // In two halves, since no instruction may use more registers than a thread has at launch.
      const int step = i / 2;
      const int byte = i % 2 * 2 * sizeof(Strip) + step * kStepEntries * shared_tile::kRowBytes;
      wgmma_bf16_transposed(reinterpret_cast<float(*)[kHalfColumns / 4]>(sums)[i % 2],
                            weights[step], entries + byte / 16);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
  }

  __device__ void normalize(Sums& sums, const Rotation& rotation) const {
    const int lane = lane_index();
    BS_UNROLL
    for (int i = 0; i < kHalfColumns / 2; ++i) sums[i] *= factors_[i / 2 % 2].normalizer;
    if (!kIsScorer && problem_.unrotate) {
      BS_UNROLL
      for (int i = 0; i < attention::kRotarySize / 8; ++i) {
        float* four = &sums[(attention::kCodes - kHalfColumns) / 2 + 4 * i];
        const float cosine = rotation.cosine(4 * i + lane % 4);
        const float sine = rotation.sine(4 * i + lane % 4);
        attention::rotate(four[0], four[1], cosine, -sine);
        attention::rotate(four[2], four[3], cosine, -sine);
      }
    }
  }

  __device__ void store(const Unit& unit, const Sums& sums) {
    const int lane = lane_index();
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (first_row() + 8 * half >= unit.heads) return;
      if (kIsScorer && lane % 4 == 0)
        totals(half).store(problem_, unit.token, unit.first_head + row(half));
      BS_UNROLL
      for (int quarter = 0; quarter < kQuarters / 2; ++quarter) {
        OutgoingQuarter(memory_.outgoing[warp_], &sums[quarter * kQuarterColumns / 2 + 2 * half])
            .store(problem_.result, unit.token, unit.first_head + first_row() + 8 * half,
                   kFirstColumn + quarter * kQuarterColumns);
      }
    }
  }

  __device__ void join(const Unit& unit, const Sums& sums, const Rotation& rotation) {
    const int lane = fresh_lane();
    Ending<kWideHeads>& ending = memory_.ending;
    wait_for_last_tile();
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int head = first_row() + 8 * half + lane / 4;
      auto* pairs = reinterpret_cast<float2*>(&memory_.part[head].values[kFirstColumn]);
      BS_UNROLL
      for (int i = 0; i < kHalfColumns / 8; ++i)
        pairs[4 * i + lane % 4] = {sums[4 * i + 2 * half], sums[4 * i + 2 * half + 1]};
      if (kIsScorer && lane % 4 == 0) {
        ending.totals[head] = totals(half);
        ending.sinks[head] = sinks_[half];
      }
    }
    if (!kIsScorer && warp_ == kConsumerWarps - 1) ending.angles[lane] = rotation.own_angle();
    join_cluster<plan::kAttention64.most_splits>(params_, unit, ending, memory_.part, warp_,
                                                 kConsumerWarps);
  }

  const AttentionParams& params_;
  const attention::SparseProblem& problem_;
  WideMemory& memory_;
  const int warp_;
  uint32_t tiles_ = 0;  // that it has released
  HeadFactors factors_[2] = {};
  RunningSoftmax<4> softmax_[2];
  float sinks_[2] = {};
};

__global__ void __launch_bounds__(kThreads, 1)
    wide_attention(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t aligned_shared[];
  auto& memory = *reinterpret_cast<WideMemory*>(aligned_shared);
  const int warp = uniform(threadIdx.x / kWarpThreads);
  const Unit first(params, first_token(), kWideHeads);
  const uint32_t* facts = prefetch_first_token(params, first, warp);
  if (warp == 0) {
    memory.ring.initialize(kProducerThreads, kConsumerThreads);
    if (elect_one()) {
      cuda::ptx::mbarrier_init(&memory.query_is_ready, kConsumerThreads + 0);
      cuda::ptx::mbarrier_init(&memory.weights_are_ready, kWarpgroupThreads + 0);
      BS_UNROLL
      for (uint64_t& barrier : memory.decays_are_ready)
        cuda::ptx::mbarrier_init(&barrier, kWarpgroupThreads + 0);
    }
  }
  __syncthreads();
  wait_for_prior_kernel();
  allow_next_kernel();
  if (warp >= kConsumerWarps) {
    shrink_registers<72>();
    WideProducer(params, memory, warp - kConsumerWarps, first.token).run(Facts(facts));
    stand_by_join(params);
  } else if (warp < kConsumerWarps / 2) {
    grow_registers<192>();
    WideConsumer<true>(params, memory, warp).run();
  } else {
    grow_registers<176>();
    WideConsumer<false>(params, memory, warp).run();
  }
}

}  // namespace

Kernel wide_attention_kernel() {
  static_assert(sizeof(WideMemory) <= (227 << 10));
  return {reinterpret_cast<const void*>(wide_attention), kThreads, sizeof(WideMemory)};
}

}  // namespace blockscale::gpu::sm90
