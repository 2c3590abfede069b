// A thin expert layer's second kernel: from h to the output. Weight bytes bound it.
//
// A cluster of one or two blocks owns a slab of the output's columns, and its warpgroups take the
// experts in turns. A warpgroup quantizes the rows of as many of its next experts as fill wgmma's
// N, and keeps from each product the sums of that expert's own rows. These go as bfloat16 to the
// block that owns their columns, which adds each token's in the order of its slots.
//
// It starts only once all kernels before the first one have ended. So it routes and fills its rings
// ahead, and waits only for h.
#include "cuda/moe/sm90/thin_routing.cuh"
#include "cuda/moe/sm90/thin_rows.cuh"
#include "cuda/moe/sm90/thin_stream.cuh"

namespace blockscale::gpu::sm90::thin_experts {
namespace {

// A warpgroup's jobs. Number -1 is the shared expert's.
class Jobs {
 public:
  __device__ Jobs(const Params& params, const Block& block) : params_(params), block_(block) {}

  __device__ bool is_split() const { return params_.launch.cluster == 2; }
  __device__ int rank() const { return is_split() ? blockIdx.x % 2 : 0; }
  __device__ int slab() const { return is_split() ? blockIdx.x / 2 : blockIdx.x; }
  __device__ int owned_pairs() const { return is_split() ? slab::kRowPairs / 2 : slab::kRowPairs; }

  __device__ int first() const { return worker() < params_.launch.deal.busy ? -1 : 0; }
  __device__ bool exists(int n) const { return n < 0 || number(n) < block_.header.tile_count; }

  __device__ Tile tile(int n) const {
    if (n < 0) return {0, 0, (1U << params_.tokens) - 1};
    return block_.header.tiles[number(n)];
  }

  __device__ Job job(int n) const {
    const auto columns = static_cast<int>(params_.h[n < 0].columns);
    return {params_, n < 0, tile(n).expert, slab(), columns, 0, 1};
  }

 private:
  __device__ int worker() const { return block_.warpgroup * params_.launch.cluster + rank(); }
  __device__ int number(int n) const { return params_.launch.deal.job(worker(), n); }

  const Params& params_;
  const Block& block_;
};

__device__ __forceinline__ void load_weights(const Params& params, const Block& block) {
  const Jobs jobs(params, block);
  Loader loader(params, block);
#pragma unroll 1
  for (int n = jobs.first();; ++n) {
    if (n == 0) block.wait_for_tiles();
    if (!jobs.exists(n)) return;
    loader.load(jobs.job(n));
  }
}

// Jobs whose rows are staged together. The shared expert's stands alone.
struct Batch {
  uint32_t ends;     // a bit for each job's last staged row
  int lane_row = 0;  // of h, for the staged row that has the lane's number

  __device__ Batch(const Params& params, const Jobs& jobs, int first, int width) {
    const int lane = lane_index();
    const bool has_job = (first >= 0 || lane == 0) && jobs.exists(first + lane);
    int end = has_job ? __popc(jobs.tile(first + lane).tokens) : 0;
    BS_UNROLL
    for (int distance = 1; distance < width; distance *= 2) {
      const int before = __shfl_up_sync(~0U, end, distance);
      end += lane >= distance ? before : 0;
    }
    ends = __reduce_or_sync(~0U, has_job && lane < width && end <= width ? 1U << (end - 1) : 0);
    if (lane < rows()) {
      const uint32_t earlier = ends & ((1U << lane) - 1);
      const Tile tile = jobs.tile(first + __popc(earlier));
      const int token = __ffs(tile.tokens_after(lane - (32 - __clz(earlier)))) - 1;
      lane_row = tile.row(token, first < 0 ? 1 : params.top_k);
    }
    __syncwarp();
  }

  __device__ int rows() const { return 32 - __clz(ends); }
};

// The results have a row for each of h's, the shared expert's last.
template <int kWidth>
__device__ __forceinline__ void send(const Block& block, const Jobs& jobs, int lane_row, int rows,
                                     const float (&sums)[kWidth / 2]) {
  const int pair = warpgroup_thread() / 4;
  const int owner = pair >= jobs.owned_pairs() ? 1 : 0;
  uint32_t* column = reinterpret_cast<uint32_t*>(block.rest) + pair - owner * jobs.owned_pairs();
  BS_UNROLL
  for (int n = 0; n < kWidth / 4; ++n) {
    const int row = input_row(n);
    uint32_t* place = column + __shfl_sync(~0U, lane_row, row) * jobs.owned_pairs();
    const float scale = block.header.teams[block.warpgroup].scales[row];
    const uint32_t both = bf16_pair(sums[sum_index(n, 0)] * scale, sums[sum_index(n, 1)] * scale);
    if (row >= rows) continue;
    if (jobs.is_split()) {
      store_to_rank(address_in_rank(place, owner), both,
                    address_in_rank(&block.header.has_results, owner));
    } else {
      *place = both;
    }
  }
  __syncwarp();
}

template <int kWidth>
__device__ __forceinline__ void multiply_jobs(const Params& params, const Block& block,
                                              const Jobs& jobs, Fp8Scales scales) {
  const auto columns = static_cast<int>(larger(params.h[0].columns, params.h[1].columns));
  uint8_t* input =
      block.input + block.warpgroup * kWidth * round_up(columns, Launch::kStageColumns);
  Multiplier<kWidth> multiplier(params, block, input);
#pragma unroll 1
  for (int n = jobs.first();;) {
    const Batch batch(params, jobs, n, kWidth);
    if (batch.ends == 0) return;
    stage_rows<kWidth, false>(block, read_only(params.h[n < 0]), batch.lane_row, batch.rows(),
                              input);
    const int result_row = batch.lane_row + (n < 0 ? params.tokens * params.top_k : 0);
    const Job job = jobs.job(n);  // a batch's jobs differ only in what the loader brings
    float kept[kWidth / 2] = {};
    int begin = 0;
#pragma unroll 1
    for (uint32_t ends = batch.ends; ends != 0; ends &= ends - 1, ++n) {
      float sums[kWidth / 2];
      multiplier.run(job, scales, sums);
      scales = {};  // which frees their registers
      // Later jobs overwrite the rows beyond this one's.
      BS_UNROLL
      for (int i = 0; i < kWidth / 4; ++i) {
        BS_UNROLL
        for (int r = 0; r < 2; ++r) {
          const int place = sum_index(i, r);
          kept[place] = input_row(i) >= begin ? sums[place] : kept[place];
        }
      }
      begin = __ffs(ends);
    }
    send<kWidth>(block, jobs, result_row, begin, kept);
  }
}

// A thread takes two columns of a token.
__device__ __forceinline__ void combine(const Params& params, const Block& block,
                                        const Jobs& jobs) {
  const int pairs = jobs.owned_pairs();
  const int shift = __ffs(pairs) - 1;
  const int pair = threadIdx.x & (pairs - 1);
  const uint32_t* results = reinterpret_cast<const uint32_t*>(block.rest) + pair;
  const int column = jobs.slab() * slab::kRows + 2 * (jobs.rank() * pairs + pair);
#pragma unroll 1
  for (int token = threadIdx.x >> shift; token < params.tokens; token += kConsumers >> shift) {
    float2 sum = {0, 0};
    const auto add = [&](int row, float weight) {
      const uint32_t both = row < 0 ? 0 : results[row * pairs];
      if (row < 0) return;
      sum = {fmaf(weight, bits_float(both << 16), sum.x),
             fmaf(weight, bits_float(both & 0xFFFF0000), sum.y)};
    };
    BS_UNROLL
    for (int slot = 0; slot < kMaxSlots; ++slot)
      add(block.header.rows[token][slot], block.header.weights[token][slot]);
    add(params.launch.deal.busy > 0 ? params.tokens * params.top_k + token : -1, 1);
    store(params.out, token, column, sum.x);
    store(params.out, token, column + 1, sum.y);
  }
}

template <int kWidth>
__device__ __forceinline__ void consume(const Params& params, const Block& block) {
  const Jobs jobs(params, block);
  uint64_t* has_results = &block.header.has_results;
  acquire_global_memory();  // for what is read ahead
  Fp8Scales scales;
  if (jobs.first() < 0 && params.is_shared_fp8()) scales.fetch(params, jobs.job(-1));
  find_tiles<true>(params, block, reinterpret_cast<uint32_t*>(block.input));
  if (jobs.is_split()) {
    const int rows = block.header.row_count + params.launch.deal.busy * params.tokens;
    if (threadIdx.x == 0) arrive_expecting(has_results, rows * jobs.owned_pairs() * 4);
    __syncwarp();
  }
  multiply_jobs<kWidth>(params, block, jobs, scales);
  begin_kernel();  // for a warpgroup without jobs
  if (jobs.is_split()) {
    block.wait_for_results();
  } else {
    block.meet_consumers();
  }
  combine(params, block, jobs);
}

template <int kWidth>
__global__ void __maxnreg__(kRegisters) down_kernel(const __grid_constant__ Params params) {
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

void launch_down(const Stream& stream, const Params& params) {
  const Launch& plan = params.launch;
  launch(stream, plan.width == 8 ? down_kernel<8> : down_kernel<16>,
         {dim3(plan.blocks), kThreads, static_cast<std::size_t>(plan.shared_bytes()), plan.cluster},
         params);
}

}  // namespace blockscale::gpu::sm90::thin_experts
