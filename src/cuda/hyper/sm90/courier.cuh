// The warp that adds up a turn's sums over the cluster, in the order of warps and then of ranks.
//
// It adds its block's parts, and writes them into the inboxes of those that need them, which counts
// on a barrier there. No block sends in turn n + 2 before it has every block's sums of turn n + 1,
// which they send after they have read those of turn n. So two inboxes do.
#pragma once

#include "cuda/device/elementwise.cuh"
#include "cuda/hyper/sm90/block.cuh"

namespace blockscale::gpu::sm90 {

template <int kWarps>
class Courier {
 public:
  using Block = HyperBlock<kWarps>;

  __device__ Courier(const HyperParams& params, Block& block)
      : params_(params), plan_(params.plan), mixer_(params.problem.mixer), block_(block) {}

  // The block's and the cluster's barriers must follow.
  __device__ void initialize() const {
    namespace ptx = cuda::ptx;
    if (lane_index() == 0) {
      for (uint64_t& barrier : block_.has_mail) ptx::mbarrier_init(&barrier, 1);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncwarp();
    block_.logit_ring.initialize(kWarpThreads, kWarpThreads);
    block_.total_ring.initialize(kWarpThreads, 1);
    // Ranks that do not exist add zeros.
#pragma unroll 1
    for (int rank = plan_.ranks; rank < kRanks; ++rank) {
      if (lane_index() < 2 * kSharedQuads)
        quads(block_.inboxes[lane_index() % 2].of[rank])[lane_index() / 2] = {};
    }
  }

  __device__ __forceinline__ void run() const {
    const int gate_mix =
        smaller(hyper::kFirstPost + gate_of_lane(), static_cast<int>(mixer_.fn.rows) - 1);
    prefetch_to_l2(mixer_.scale);
    prefetch_to_l2(mixer_.base + gate_mix);
    for_own_columns([&](int, int column) { prefetch_chunk<false>(mixer_.norm_weight, 0, column); });
    const Routes routes = find_routes();
    cuda::ptx::barrier_cluster_wait();
    begin_kernel();
    const hyper::Affine pre_affine = load_affine(mixer_, quarter_of_lane());
    const hyper::Affine gate_affine = load_affine(mixer_, gate_mix);
    share_norm_weight();
    RingPosition<2> logits;
    // The turn after the last tile adds up only its x.
#pragma unroll 1
    for (int turn = 0; tokens_of(params_, turn - 1) > 0; ++turn) {
      const int gate_tokens = params_.problem.has_gates() ? tokens_of(params_, turn) : 0;
      // After the last tile, Sinkhorn is the longer wait.
      const bool is_last = tokens_of(params_, turn + 1) <= 0;
      const Inbox& inbox = exchange(routes, turn, gate_tokens > 0);
      const float inv_rms = quick_inverse_rms(inbox, &SharedSums::squares, kStreams);
      if (!is_last) share_totals(inbox, pre_affine, inv_rms);
      const int first = plan_.first_owned(blockIdx.x, turn);
#pragma unroll 1
      for (int token = first; token < gate_tokens; token += plan_.ranks, logits.advance()) {
        block_.logit_ring.wait_until_empty(logits);
        const auto part = [&](int rank) {
          return inbox.gates[token - first + rank][gate_of_lane()];
        };
        const float product = plan_.ranks == kRanks ? over_ranks(part) : over_ranks([&](int rank) {
          return rank < plan_.ranks ? part(rank) : 0;
        });
        hand_over(gate_affine.logit(product, __shfl_sync(~0U, inv_rms, token * kTokenLanes)),
                  logits);
      }
      if (is_last) share_totals(inbox, pre_affine, inv_rms);
    }
  }

 private:
  static constexpr int kRanks = HyperPlan::kMaxRanks;
  static constexpr int kSharedQuads = sizeof(SharedSums) / sizeof(float4);
  static constexpr int kGateQuads = kGateMixes / 4;
  static constexpr int kTokenQuads = hyper::kMixes / 4;

  template <class Values>
  static __device__ float4* quads(Values& values) {
    return reinterpret_cast<float4*>(&values);
  }

  // Calls visit(the start of a run in the block, and in x).
  template <class Visit>
  static __device__ __forceinline__ void for_own_columns(Visit visit) {
    BS_UNROLL
    for (int first = 0; first < Block::kColumns; first += kWarpThreads * kRun) {
      if (const int own = first + lane_index() * kRun; own < Block::kColumns)
        visit(own, blockIdx.x * Block::kColumns + own);
    }
  }

  __device__ __forceinline__ void share_norm_weight() const {
    for_own_columns([&](int own, int column) {
      float values[kRun] = {1, 1, 1, 1, 1, 1, 1, 1};
      if (params_.problem.has_norm()) load_chunk<false>(mixer_.norm_weight, 0, column, values);
      float4* target = quads(block_.norm_weight[own]);
      target[0] = {values[0], values[1], values[2], values[3]};
      target[1] = {values[4], values[5], values[6], values[7]};
    });
  }

  __device__ __forceinline__ float4 over_warps(int quad) const {
    float4 sum = quads(block_.parts[0])[quad];
    BS_UNROLL
    for (int warp = 1; warp < kWarps; ++warp) {
      const float4 part = quads(block_.parts[warp])[quad];
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    return sum;
  }

  // Of one quad: its place in TileSums and in an Inbox, and the rank that gets it.
  struct Route {
    int source;
    int target;
    int rank;
  };

  // Each lane adds up a quad of some token's gates. Then the last 8 of those are left, beside the
  // shared sums, which two lanes each send to half of the ranks.
  struct Routes {
    Route early;
    Route late;
  };
  static constexpr int kLateGates = kTileTokens * kGateQuads - kWarpThreads;
  static_assert(kLateGates + 2 * kSharedQuads == kWarpThreads);

  __device__ __forceinline__ Routes find_routes() const {
    const int own = blockIdx.x;
    const auto of_gates = [&](int index) {
      const int token = index / kGateQuads;
      const int quad = index % kGateQuads;
      return Route{token * kTokenQuads + 1 + quad,
                   kRanks * kSharedQuads + plan_.slot(token, own) * kGateQuads + quad,
                   plan_.owner(token, 0)};
    };
    const auto of_shared = [&](int index) {
      const int quad = index % kSharedQuads;
      return Route{quad < kTileTokens ? quad * kTokenQuads : quad + kTileTokens * (kTokenQuads - 1),
                   own * kSharedQuads + quad, index / kSharedQuads};
    };
    const int lane = lane_index();
    Routes routes{of_gates(lane),
                  lane < kLateGates ? of_gates(kWarpThreads + lane) : of_shared(lane - kLateGates)};
    // Keeps the compiler from working them out in each turn.
    for (Route* route : {&routes.early, &routes.late})
      asm volatile("" : "+r"(route->source), "+r"(route->target), "+r"(route->rank));
    return routes;
  }

  __device__ __forceinline__ const Inbox& exchange(const Routes& routes, int turn,
                                                   bool has_gates) const {
    uint64_t* barrier = &block_.has_mail[turn & 1];
    const auto send = [&](float4 sum, const Route& route, int shift) {
      const int rank = route.rank + shift;
      store_to_rank(address_in_rank(quads(block_.inboxes[turn & 1]) + route.target, rank), sum,
                    address_in_rank(barrier, rank));
    };
    const int owned = has_gates ? plan_.owned_count(blockIdx.x, turn) : 0;
    if (lane_index() == 0)
      arrive_expecting(barrier, plan_.ranks * (kSharedQuads + owned * kGateQuads) * sizeof(float4));
    named_barrier(Block::kHasParts, Block::kTurnThreads);
    const float4 early = over_warps(routes.early.source);
    const float4 late = over_warps(routes.late.source);
    const bool shares = lane_index() >= kLateGates;
    if (has_gates) send(early, routes.early, plan_.shift(turn));
    if (has_gates || shares) send(late, routes.late, shares ? 0 : plan_.shift(turn));
    if (shares) {
      BS_UNROLL
      for (int step = 2; step < kRanks; step += 2) {
        if (routes.late.rank + step >= plan_.ranks) break;
        send(late, routes.late, step);
      }
    }
    namespace ptx = cuda::ptx;
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, barrier,
                                          turn >> 1 & 1)) {
    }
    __syncwarp();
    return block_.inboxes[turn & 1];
  }

  template <int kCount = kRanks, class Part>
  static __device__ __forceinline__ float over_ranks(Part part) {
    float sums[2] = {part(0), part(1)};
    BS_UNROLL
    for (int rank = 2; rank < kCount; ++rank) sums[rank % 2] += part(rank);
    return sums[0] + sums[1];
  }

  // Of this lane's token: within two units in the last place, and without a division's branches.
  __device__ __forceinline__ float quick_inverse_rms(const Inbox& inbox,
                                                     float (SharedSums::*squares)[kTileTokens],
                                                     int streams) const {
    const float own = over_ranks<kRanks / kTokenLanes>([&](int index) {
      return (inbox.of[index * kTokenLanes + quarter_of_lane()].*squares)[token_of_lane()];
    });
    const float sum = over_quarters(own, [](float a, float b) { return a + b; });
    return rsqrtf(fmaf(sum, params_.inverse_width / streams, mixer_.norm_eps));
  }

  __device__ __forceinline__ void share_totals(const Inbox& inbox, const hyper::Affine& affine,
                                               float inv_rms) const {
    const float product = over_ranks(
        [&](int rank) { return inbox.of[rank].pre[token_of_lane()][quarter_of_lane()]; });
    const float x_factor = quick_inverse_rms(inbox, &SharedSums::x_squares, 1);
    block_.pre[token_of_lane()][quarter_of_lane()] =
        hyper::pre_weight(affine.logit(product, inv_rms), mixer_.eps);
    if (quarter_of_lane() == 0)
      block_.x_factors[token_of_lane()] = params_.problem.has_norm() ? x_factor : 1;
    if (params_.problem.has_fp8()) share_amax();
    block_.total_ring.mark_full({});
  }

  // A lane has a token's block of FP8.
  __device__ __forceinline__ void share_amax() const {
    constexpr int kShare = HyperPlan::kScaleWarps;
    if (quarter_of_lane() >= kWarps / kShare) return;
    uint32_t amax = 0;
    BS_UNROLL
    for (int i = 0; i < kShare; ++i)
      amax = larger(amax, block_.amax_parts[quarter_of_lane() * kShare + i][token_of_lane()]);
    block_.amax[quarter_of_lane()][token_of_lane()] = amax;
  }

  __device__ __forceinline__ void hand_over(float logit, RingPosition<2> position) const {
    if (lane_index() < kGateMixes) block_.logits[position.slot][lane_index()] = logit;
    block_.logit_ring.mark_full(position);
  }

  const HyperParams& params_;
  const HyperPlan& plan_;
  const hyper::Mixer& mixer_;
  Block& block_;
};

}  // namespace blockscale::gpu::sm90
