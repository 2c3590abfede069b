// bfloat16 x times FP4 weights on Hopper.
//
// Tile: C::kRows weight rows x C::kTokens tokens. Weights are decoded in registers and are wgmma's
// A operand; x stays in shared memory as B. Blocks are persistent and follow a plan::Schedule.
//
// One producer thread fills stage s of a ring with TMA and arms full[s]. Each consumer warp arrives
// on empty[s] once its last wgmma on that stage is complete. TMA supplies zeros beyond the edges of
// both operands, so the main loop knows no edges. That is slow, though, so only the schedule's
// tile_tokens are loaded; the other tokens' sums come from stale memory and are never stored.
//
// A consumer decodes one batch of weights while the tensor cores multiply the one before. Weight
// bytes bound the kernel up to about 64 tokens, tensor cores beyond.
#pragma once

#include <cuda/ptx>
#include <utility>

#include "cuda/common/pairs.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/sm90/config.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/exchange.cuh"

namespace blockscale::gpu::sm90 {

template <int kStages>
struct RingPosition {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

__device__ __forceinline__ void wait_for_phase(uint64_t& barrier, uint32_t phase) {
  while (!cuda::ptx::mbarrier_try_wait_parity(&barrier, phase)) {
  }
}

// This block's share of the schedule. The grid is (split, clusters).
template <class C>
struct Work {
  const plan::Schedule& schedule;
  int index = blockIdx.y;
  plan::StageRange stages = schedule.stage_range(blockIdx.x);

  __device__ bool remains() const { return index < schedule.tiles(); }
  __device__ void advance() { index += schedule.clusters; }
  __device__ Corner corner() const {
    const plan::TileIndex tile = schedule.tile(index);
    return {tile.row * C::kRows, tile.token * schedule.tile_tokens};
  }
};

template <class C>
__device__ __forceinline__ void load_stage(const GemmParams& params, SharedStorage<C>& shared,
                                           int slot, Corner corner, int stage, uint64_t policy) {
  namespace ptx = cuda::ptx;
  uint64_t* full = &shared.full[slot];
  const uint32_t bytes =
      sizeof(typename C::StageWeights) + params.schedule.tile_tokens * C::kStageK * 2;
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full, bytes);
  const int column = params.schedule.first_column + stage * C::kStageK;
  load_box(shared.weights[slot], params.weights,
           {0, column / slab::kUnitK, corner.row / slab::kRows}, full, policy);
  BS_UNROLL
  for (int box = 0; box < C::kStageBoxes; ++box) {
    const int box_corner[2] = {column + box * shared_tile::kColumns, corner.token};
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared.x[slot][box], &params.x,
                              box_corner, full);
  }
}

// Runs on one thread.
template <class C>
__device__ __forceinline__ void produce(const GemmParams& params, SharedStorage<C>& shared) {
  Work<C> work{params.schedule};
  prefetch_tensor_map(params.x);
  prefetch_tensor_map(params.weights);
  // The prior kernel may yet write these weights, which the L2 would see and a ring would not.
  const int first_slab = work.corner().row / slab::kRows;
  const int end = smaller(work.stages.end, work.stages.begin + params.prefetch_stages);
  for (int stage = work.stages.begin; stage < end; ++stage) {
    const int column = params.schedule.first_column + stage * C::kStageK;
    prefetch_box_to_l2(params.weights, {0, column / slab::kUnitK, first_slab});
  }
  if (params.staged) prefetch_tensor_map(params.out);
  // Weights that are read once should not push x and the model's other data out of the L2.
  const uint64_t policy =
      l2_policy(params.schedule.token_tiles == 1 ? Eviction::kFirst : Eviction::kNormal);
  wait_for_prior_kernel();
  RingPosition<C::kStages> position;
  for (; work.remains(); work.advance()) {
    const Corner corner = work.corner();
    for (int stage = work.stages.begin; stage < work.stages.end; ++stage, position.advance()) {
      wait_for_phase(shared.empty[position.stage], position.phase ^ 1);
      load_stage(params, shared, position.stage, corner, stage, policy);
    }
  }
  // Any earlier, the next kernel's prefetches would compete with these loads.
  allow_next_kernel();
}

template <class C>
struct PackedBatch {
  uint2 codes[C::kSlabs][C::kBatchUnits];
  typename slab::Codec<C::kFormat>::ScaleWord scales[C::kSlabs][C::kBatchUnits];
};

template <class C>
using DecodedBatch = uint32_t[C::kBatchUnits * 2][C::kSlabs][4];

template <class C>
__device__ __forceinline__ PackedBatch<C> read_batch(const typename C::StageWeights& weights,
                                                     Consumer<C> me, int batch) {
  PackedBatch<C> packed;
  BS_UNROLL
  for (int s = 0; s < C::kSlabs; ++s) {
    BS_UNROLL
    for (int u = 0; u < C::kBatchUnits; ++u) {
      const auto& unit = weights[me.group * C::kSlabs + s][batch * C::kBatchUnits + u];
      packed.codes[s][u] = reinterpret_cast<const uint2*>(unit.codes)[me.thread];
      packed.scales[s][u] = unit.scales[me.thread / 4];
    }
  }
  return packed;
}

template <class C>
__device__ __forceinline__ void decode_batch(const PackedBatch<C>& packed, bool is_wide,
                                             DecodedBatch<C>& a) {
  BS_UNROLL
  for (int step = 0; step < C::kBatchUnits * 2; ++step) {
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      const uint2 codes = packed.codes[s][step / 2];
      decode_word(step % 2 == 0 ? codes.x : codes.y,
                  slab::Codec<C::kFormat>::multipliers(packed.scales[s][step / 2], step % 2),
                  is_wide, a[step][s]);
      pin(a[step][s]);
    }
  }
}

template <class C>
__device__ __forceinline__ void multiply_batch(const DecodedBatch<C>& a, uint64_t x_descriptor,
                                               int batch, bool accumulate, typename C::Sums& sums) {
  wgmma_fence();
  BS_UNROLL
  for (int step = 0; step < C::kBatchUnits * 2; ++step) {
    const int column = batch * C::kBatchUnits * slab::kUnitK + step * 16;
    const int offset = column / shared_tile::kColumns * sizeof(typename C::Box) +
                       column % shared_tile::kColumns * 2;
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      wgmma_bf16(sums[s], a[step][s], x_descriptor + offset / 16, accumulate || column > 0);
    }
  }
  wgmma_commit();
}

template <bool kIsWide, class C>
__device__ __forceinline__ void multiply_tile(SharedStorage<C>& shared, Consumer<C> me, int stages,
                                              RingPosition<C::kStages>& position,
                                              typename C::Sums& sums) {
  DecodedBatch<C> decoded[2];
  int prior_slot = 0;
  const auto release_prior = [&] {
    if (me.thread % kWarpThreads == 0) cuda::ptx::mbarrier_arrive(&shared.empty[prior_slot]);
  };
  // Given a path around this loop, ptxas would define the sums on it and serialize wgmma.
  int stage = 0;
#pragma unroll 1
  do {
    const auto& weights = shared.weights[position.stage];
    const uint64_t x = shared_tile::descriptor(shared_address(shared.x[position.stage]));
    wait_for_phase(shared.full[position.stage], position.phase);
    PackedBatch<C> packed = read_batch(weights, me, 0);
    BS_UNROLL
    for (int batch = 0; batch < C::kStageBatches; ++batch) {
      const PackedBatch<C> current = packed;
      if (batch + 1 < C::kStageBatches) packed = read_batch(weights, me, batch + 1);
      decode_batch(current, kIsWide, decoded[batch % 2]);
      multiply_batch<C>(decoded[batch % 2], x, batch, stage > 0, sums);
      wgmma_wait<1>();
      if (batch == 0 && stage > 0) release_prior();
    }
    prior_slot = position.stage;
    position.advance();
  } while (++stage < stages);
  wgmma_wait<0>();
  release_prior();
  BS_UNROLL
  for (auto& slab_sums : sums) pin(slab_sums);
}

template <class C>
__device__ __forceinline__ void consume(const GemmParams& params, SharedStorage<C>& shared,
                                        Consumer<C> me) {
  Work<C> work{params.schedule};
  RingPosition<C::kStages> position;
  const Exchange<C> exchange(shared, params.exchange);
  exchange.begin();
  if (C::kFormat == Format::kMxfp4 && threadIdx.x == 0) prefetch_to_l2(params.footer);
  wait_for_prior_kernel();
  const uint32_t wide_word = C::kFormat == Format::kMxfp4 ? params.footer->is_wide : 0;
  for (; work.remains(); work.advance()) {
    const Corner corner = work.corner();
    const RawRowTerms terms = fetch_terms(params.epilogue, me, corner);
    typename C::Sums sums;
    const int stages = work.stages.end - work.stages.begin;
    // The vote tells the compiler that a warp takes one branch.
    const bool is_wide = C::kFormat == Format::kMxfp4 && __any_sync(~0U, wide_word != 0);
    if (is_wide) {
      multiply_tile<true>(shared, me, stages, position, sums);
    } else {
      multiply_tile<false>(shared, me, stages, position, sums);
    }
    if (!exchange.reduce(me.warp, sums)) return;
    finish_sums(params.epilogue, me, corner, terms, is_wide, sums);
    if (C::kCanStage && params.staged) {
      store_staged(params, shared, me, corner, sums);
    } else {
      store_direct(params, me, corner, sums);
    }
  }
  if (me.thread == 0) wait_for_staged_stores();
}

template <class C>
__global__ void __maxnreg__(C::kRegisters) gemm_kernel(const __grid_constant__ GemmParams params) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(shared_bytes);
  if (threadIdx.x < C::kStages) {
    cuda::ptx::mbarrier_init(&shared.full[threadIdx.x], 1);
    cuda::ptx::mbarrier_init(&shared.empty[threadIdx.x], C::kWarps);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
  if (threadIdx.x == kWarpThreads) Exchange<C>(shared, params.exchange).initialize();
  __syncthreads();
  // The shuffle tells the compiler that a warp takes one branch.
  const int warp = __shfl_sync(~0U, threadIdx.x / kWarpThreads, 0);
  if (warp >= C::kWarps) {
    if constexpr (C::kMovesRegisters) shrink_registers<C::kProducerRegisters>();
    if (warp == C::kWarps && elect_one()) produce(params, shared);
  } else {
    if constexpr (C::kMovesRegisters) grow_registers<C::kConsumerRegisters>();
    consume(params, shared,
            Consumer<C>{warp, warp / 4, static_cast<int>(threadIdx.x % kGroupThreads)});
  }
}

template <Format kFormat, int... kTileIndices>
KernelTable make_kernel_table(std::integer_sequence<int, kTileIndices...>) {
  return {Kernel{reinterpret_cast<const void*>(gemm_kernel<Config<kFormat, kTileIndices>>),
                 Config<kFormat, kTileIndices>::kThreads,
                 sizeof(SharedStorage<Config<kFormat, kTileIndices>>)}...};
}

template <Format kFormat>
const KernelTable& kernel_table() {
  static const KernelTable table =
      make_kernel_table<kFormat>(std::make_integer_sequence<int, plan::kTiles.size()>());
  return table;
}

}  // namespace blockscale::gpu::sm90
