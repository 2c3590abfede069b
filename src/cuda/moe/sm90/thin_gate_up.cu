// A thin expert layer's first kernel: from x and the logits to h. One block an SM; weight bytes
// bound it, and with one token, latency.
//
// A block quantizes all tokens once, and multiplies each of its slabs by all of them. Only the sums
// of the expert's own tokens are kept. The warpgroups divide K; the second hands its sums to the
// first, in two inboxes by turns. A block with a slab of the shared expert routes only after that,
// so memory is busy while the others route.
//
// With SMs to spare, a cluster of two blocks takes a single job, and its four warpgroups divide K.
//
// The next kernel may start once the prior one has ended, and relies on that.
#include "cuda/moe/sm90/thin_routing.cuh"
#include "cuda/moe/sm90/thin_rows.cuh"
#include "cuda/moe/sm90/thin_stream.cuh"

namespace blockscale::gpu::sm90::thin_experts {
namespace {

// A block's jobs. Number -1 is the shared expert's.
class Jobs {
 public:
  __device__ Jobs(const Params& params, const Block& block) : params_(params), block_(block) {}

  __device__ bool is_split() const { return params_.launch.cluster == 2; }
  __device__ int rank() const { return is_split() ? blockIdx.x % 2 : 0; }

  __device__ int first() const { return worker() < deal().busy ? -1 : 0; }
  __device__ bool may_be_routed() const {
    return number(0) < params_.tokens * params_.top_k * slabs();
  }
  __device__ bool exists(int n) const { return number(n) < block_.header.tile_count * slabs(); }

  __device__ Tile tile(int n) const {
    if (n < 0) return {0, 0, (1U << params_.tokens) - 1};
    return block_.header.tiles[tile_number(n)];
  }

  __device__ Job job(int n) const {
    return {params_,
            n < 0,
            tile(n).expert,
            n < 0 ? worker() : number(n) - tile_number(n) * slabs(),
            static_cast<int>(params_.x.columns),
            rank() * Launch::kWarpgroups + block_.warpgroup,
            params_.launch.cluster * Launch::kWarpgroups};
  }

 private:
  __device__ const thin_moe::Deal& deal() const { return params_.launch.deal; }
  __device__ int worker() const { return is_split() ? blockIdx.x / 2 : blockIdx.x; }
  __device__ int slabs() const { return params_.packed[0].slabs; }
  __device__ int number(int n) const { return deal().job(worker(), n); }
  __device__ int tile_number(int n) const { return __umulhi(number(n), params_.slab_reciprocal); }

  const Params& params_;
  const Block& block_;
};

__device__ __forceinline__ void load_weights(const Params& params, const Block& block) {
  const Jobs jobs(params, block);
  Loader loader(params, block);
  if (jobs.first() < 0) loader.prefetch(jobs.job(-1), 0, params.early_stages);
  wait_for_prior_kernel();
  allow_next_kernel();
#pragma unroll 1
  for (int n = jobs.first();; ++n) {
    if (n == 0) {
      if (!jobs.may_be_routed()) return;
      block.wait_for_tiles();
    }
    if (n >= 0 && !jobs.exists(n)) return;
    const Job job = jobs.job(n);
    loader.load(job, 0, params.launch.slots);
    // Memory stays busy while the consumers quantize x.
    if (n == jobs.first()) loader.prefetch(job, params.launch.slots, params.late_stages);
    loader.load(job, params.launch.slots);
  }
}

// The first warpgroup gets the sums of both.
template <int kWidth>
__device__ __forceinline__ void add_halves(const Block& block, int turn,
                                           float (&sums)[kWidth / 2]) {
  float4* inbox = reinterpret_cast<float4*>(block.rest) + turn * (kWidth / 8) * kWarpgroupThreads +
                  warpgroup_thread();
  BS_UNROLL
  for (int j = 0; j < kWidth / 8; ++j) {
    const float* quad = sums + 4 * j;
    if (block.warpgroup == 1) inbox[j * kWarpgroupThreads] = {quad[0], quad[1], quad[2], quad[3]};
  }
  block.meet_consumers();
  BS_UNROLL
  for (int j = 0; j < kWidth / 8; ++j) {
    if (block.warpgroup == 1) break;
    const float4 other = inbox[j * kWarpgroupThreads];
    float* quad = sums + 4 * j;
    quad[0] += other.x, quad[1] += other.y, quad[2] += other.z, quad[3] += other.w;
  }
}

// The first block of a cluster gets the sums of both, in the inbox that its only job leaves free.
template <int kWidth>
__device__ __forceinline__ void add_blocks(const Block& block, int rank, int turn,
                                           float (&sums)[kWidth / 2]) {
  float* inbox =
      reinterpret_cast<float*>(block.rest) + turn * kWidth * slab::kRows + warpgroup_thread();
  uint64_t* has_results = &block.header.has_results;
  if (rank == 1) {
    BS_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
      store_to_rank(address_in_rank(inbox + i * kWarpgroupThreads, 0), float_bits(sums[i]),
                    address_in_rank(has_results, 0));
    }
    return;
  }
  if (threadIdx.x == 0) arrive_expecting(has_results, kWidth * slab::kRows * 4);
  __syncwarp();
  block.wait_for_results();
  BS_UNROLL
  for (int i = 0; i < kWidth / 2; ++i) sums[i] += inbox[i * kWarpgroupThreads];
}

template <int kWidth>
__device__ __forceinline__ void activate(const Params& params, const Block& block, const Job& job,
                                         const Tile& tile, const float (&sums)[kWidth / 2]) {
  const MutableMatrixView& h = params.h[job.is_shared];
  uint16_t* channel =
      static_cast<uint16_t*>(h.data) + job.slab * slab::kRowPairs + warpgroup_thread() / 4;
  BS_UNROLL
  for (int n = 0; n < kWidth / 4; ++n) {
    const int token = input_row(n);
    const auto value = [&](int r) {
      const float sum = sums[sum_index(n, r)] * block.header.teams[0].scales[token];
      return job.is_fp8 ? bf16_to_float(float_to_bf16(sum)) : sum;  // as sum_type() has it
    };
    const int row = tile.row(token, job.is_shared ? 1 : params.top_k);
    store_if(tile.has(token), channel + row * static_cast<int>(h.row_stride),
             float_to_bf16(swiglu(params.activation, value(0), value(1))));
  }
}

template <int kWidth>
__device__ __forceinline__ void consume(const Params& params, const Block& block) {
  const Jobs jobs(params, block);
  Multiplier<kWidth> multiplier(params, block, block.input);
  auto* ranks = reinterpret_cast<uint32_t*>(block.rest) + 2 * kWidth * slab::kRows;
  if (blockIdx.x == 0) prefetch_bias(params);
  Fp8Scales scales;
  if (jobs.first() < 0) {
    wait_for_prior_kernel();
    if (params.is_shared_fp8()) scales.fetch(params, jobs.job(-1));
  }
#pragma unroll 1
  for (int n = jobs.first();; ++n) {
    if (n == 0) {
      if (!jobs.may_be_routed()) return;
      wait_for_prior_kernel();  // after what the compiler takes out of this loop
      find_tiles<false>(params, block, ranks);
    }
    if (n >= 0 && __any_sync(~0U, !jobs.exists(n))) return;
    if (n == jobs.first())
      stage_rows<kWidth, true>(block, params.x, lane_index(), params.tokens, block.input);
    const Job job = jobs.job(n);
    float sums[kWidth / 2];
    multiplier.run(job, scales, sums);
    add_halves<kWidth>(block, n & 1, sums);
    if (block.warpgroup == 0 && jobs.is_split())
      add_blocks<kWidth>(block, jobs.rank(), ~n & 1, sums);
    if (block.warpgroup == 0 && jobs.rank() == 0)
      activate<kWidth>(params, block, job, jobs.tile(n), sums);
  }
}

template <int kWidth>
__global__ void __maxnreg__(kRegisters) gate_up_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t shared_bytes[];
  const Block block(params.launch, shared_bytes);
  block.initialize(params);
  if (!block.is_loader()) {
    consume<kWidth>(params, block);
  } else if (elect_one()) {
    load_weights(params, block);
  }
  block.finish();
}

}  // namespace

void launch_gate_up(const Stream& stream, const Params& params) {
  const Launch& plan = params.launch;
  launch(stream, plan.width == 8 ? gate_up_kernel<8> : gate_up_kernel<16>,
         {dim3(plan.blocks), kThreads, static_cast<std::size_t>(plan.shared_bytes()), plan.cluster},
         params);
}

}  // namespace blockscale::gpu::sm90::thin_experts
