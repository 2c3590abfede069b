// Attention for 8 or 16 heads a block, straight from the cache's bytes.
//
// A producer copies tiles of 64 entries into a ring. Eight workers divide each step in its own way:
// the scores by entries, the softmax by heads, and the weighted sum by columns. A lone warp issues
// an instruction only every third cycle or so, so all work is spread evenly, and two blocks share
// an SM.
//
// Unless a cluster splits a token, blocks persist: the next tiles arrive while a result is stored.
#include "cuda/attention/sm90/narrow_producer.cuh"
#include "cuda/attention/sm90/narrow_products.cuh"
#include "cuda/attention/sm90/narrow_query.cuh"

namespace blockscale::gpu::sm90 {
namespace {

constexpr int kThreads = kWorkerThreads + kWarpgroupThreads;
constexpr int kBlocksPerSm = plan::kAttention8.blocks_per_sm;
static_assert(kBlocksPerSm == plan::kAttention16.blocks_per_sm);

template <int kHeads>
class Worker {
 public:
  __device__ Worker(const AttentionParams& params, NarrowMemory<kHeads>& memory, int warp)
      : params_(params), problem_(params.problem), memory_(memory), warp_(warp) {}

  __device__ void run(int token, const uint32_t* first_facts) {
    const auto tokens = static_cast<int>(problem_.token_count);
    wait_for_prior_kernel();
    allow_next_kernel();
    Facts facts(first_facts);
    const Unit first(params_, token, kHeads);
    query().request(first);
    if (warp_ == kWorkers - 1 && lane_index() < kHeads)
      memory_.ending.sinks[lane_index()] = ask_sink(problem_, first.first_head + lane_index());
    Rotation rotation(params_, facts);
    while (true) {
      const Unit unit(params_, token, kHeads);
      token += token_step();
      if (token < tokens) {
        facts = Facts(Facts::address(params_, token));
        prefetch_query(problem_, {params_, token, kHeads}, head(lane_index()));
      }
      query().prepare(rotation);
      StripSummer<kHeads> summer(memory_, warp_);
      attend(summer);
      if (token < tokens) {
        query().request({params_, token, kHeads});
        rotation = Rotation(params_, facts);
      }
      finish(unit, summer);
      if (token >= tokens) return;
      release();
    }
  }

 private:
  static constexpr int kOctets = kHeads / kOctet;
  static_assert(kHeads * sizeof(NarrowSums) <= sizeof(EntryRows));

  __device__ NarrowQuery<kHeads> query() const { return {params_, memory_, warp_}; }
  __device__ int head(int octet) const { return octet * kOctet + warp_; }

  __device__ void release() {
    memory_.ring.mark_empty(at_);
    at_.advance();
  }

  // It keeps the last tile's stage.
  __device__ void attend(StripSummer<kHeads>& summer) {
    const GroupScorer<kHeads> scorer(memory_, warp_);
    RunningSoftmax<kWarpThreads> softmax[kOctets];
    for (;; release()) {
      memory_.ring.wait_until_full(at_);
      const NarrowHeader& header = memory_.headers[at_.slot];
      scorer.score(at_.slot);
      const int lane = lane_index();
      const uint32_t exist = header.exist[lane / 8] >> lane % 8 * 2;
      const bool is_last = uniform(header.is_last) != 0;
      wait_for_workers();
      BS_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) weigh(head(octet), exist, softmax[octet]);
      wait_for_workers();
      summer.add(at_.slot);
      if (is_last) break;
    }
    BS_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) {
      const Totals totals = {softmax[octet].maximum, sum_over<kWarpThreads>(softmax[octet].sum)};
      if (lane_index() == 0) memory_.ending.totals[head(octet)] = totals;
    }
    if (warp_ == 0) memory_.ending.angles[lane_index()] = memory_.angles[0][lane_index()];
  }

  // A lane takes a pair of entries.
  __device__ void weigh(int head, uint32_t exist, RunningSoftmax<kWarpThreads>& softmax) const {
    const int lane = lane_index();
    const float2 first = reinterpret_cast<const float2*>(memory_.scores[0][head])[lane];
    const float2 second = reinterpret_cast<const float2*>(memory_.scores[1][head])[lane];
    float scores[2] = {(exist & 1) != 0 ? first.x + second.x : -INFINITY,
                       (exist & 2) != 0 ? first.y + second.y : -INFINITY};
    const float decay = softmax.raise(scores);
    softmax.weigh(scores);
    if (lane == 0) memory_.decays[head] = decay;
    reinterpret_cast<uint32_t*>(&memory_.weights.chunk(head, lane / 4))[lane % 4] =
        bf16_pair(scores[0], scores[1]);
  }

  // Sums pass through a stage, so that a warp stores each head. In a cluster all use the first.
  __device__ void finish(const Unit& unit, const StripSummer<kHeads>& summer) const {
    const int splits = params_.splits;
    auto* rows = reinterpret_cast<NarrowSums*>(memory_.rows[splits > 1 ? 0 : at_.slot].bytes);
    wait_for_workers();
    summer.write(rows);
    if (splits > 1) {
      join_cluster<plan::kAttention8.most_splits>(params_, unit, memory_.ending, rows, warp_,
                                                  kWorkers);
    } else {
      wait_for_workers();
      join_parts<1>(params_, unit, memory_.ending, rows, warp_, kWorkers);
    }
  }

  const AttentionParams& params_;
  const attention::SparseProblem& problem_;
  NarrowMemory<kHeads>& memory_;
  const int warp_;
  RingPosition<kNarrowStages> at_;
};

template <int kHeads>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    narrow_attention(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) uint8_t narrow_shared[];
  auto& memory = *reinterpret_cast<NarrowMemory<kHeads>*>(narrow_shared);
  const int warp = uniform(threadIdx.x / kWarpThreads);
  const Unit first(params, first_token(), kHeads);
  const uint32_t* facts = prefetch_first_token(params, first, warp);
  if (warp == 0) memory.ring.initialize(2 * kWarpgroupThreads, kWorkerThreads);
  __syncthreads();
  if (warp < kWorkers) {
    grow_registers<104>();
    Worker<kHeads>(params, memory, warp).run(first.token, facts);
  } else {
    shrink_registers<32>();
    NarrowProducer<kHeads>(params, memory, warp - kWorkers).run(first.token, facts);
    stand_by_join(params);
  }
}

template <int kHeads>
Kernel kernel_of() {
  static_assert(kBlocksPerSm * (sizeof(NarrowMemory<kHeads>) + 1024) <= (228 << 10));
  return {reinterpret_cast<const void*>(narrow_attention<kHeads>), kThreads,
          sizeof(NarrowMemory<kHeads>)};
}

}  // namespace

Kernel narrow_attention_kernel(int heads) {
  return heads == kOctet ? kernel_of<kOctet>() : kernel_of<2 * kOctet>();
}

}  // namespace blockscale::gpu::sm90
