// The Hopper GEMM: one pipeline for every pairing of formats and every kind of grouping.
//
// Tile: C::kRows weight rows x C::kTokens tokens. Blocks are persistent, and follow plan::Schedule.
// Consumer warpgroups multiply, and add up a split K. Rings join them to the block's other warps:
//
// - queue: the loader tells all others the next tile, or that there is none.
// - stage_ring: the loader's TMA brings x and weights.
// - scale_ring: the scale warps bring block scales, if x is FP8.
// - store_ring: the store warp takes the results, under token slabs.
#pragma once

#include <array>
#include <cuda/ptx>
#include <utility>

#include "cuda/gemm/sm90/exchange.cuh"
#include "cuda/gemm/sm90/multiply_fp8.cuh"
#include "cuda/gemm/sm90/multiply_packed.cuh"
#include "cuda/gemm/sm90/multiply_plain.cuh"
#include "cuda/gemm/sm90/multiply_row_scaled.cuh"
#include "cuda/gemm/sm90/multiply_widened.cuh"
#include "cuda/gemm/sm90/token_slab_epilogue.cuh"
#include "cuda/gemm/sm90/weight_slab_epilogue.cuh"

namespace blockscale::gpu::sm90 {

// Sums that only wgmma defines would look to ptxas as if they lived on through the epilogue.
template <class C>
__device__ __forceinline__ void clear(typename C::Sums& sums) {
  BS_UNROLL
  for (int i = 0; i < C::kSlabs * C::kWidth / 2; ++i) sums[i % C::kSlabs][i / C::kSlabs] = 0;
}

template <class C, class Hooks>
__device__ __forceinline__ void consume_token_slabs(const GemmParams& params,
                                                    SharedStorage<C>& shared, Consumer me,
                                                    const Hooks& hooks) {
  RingPosition<C::kStages> position;
  ScaleReader<C> scales(shared);
  TokenSlabEpilogue<C> epilogue(params, shared, me);
  const TokenSlabTurns<C> turns(me.warpgroup);
  wait_for_inputs(params);
  for_each_work(shared, [&](const Work& work) {
    typename C::Sums sums;
    clear<C>(sums);
    multiply_token_slabs(shared, me, turns, work.row, params.schedule.stages, position, scales,
                         sums);
    epilogue.run(work, scales, sums, hooks);
    return true;
  });
  turns.end();
}

template <class C>
__device__ __forceinline__ void multiply_by_rows(const GemmParams& params, SharedStorage<C>& shared,
                                                 const Work& work, Consumer me,
                                                 plan::StageRange range,
                                                 RingPosition<C::kStages>& position,
                                                 ScaleReader<C>& scales, typename C::Sums& sums) {
  const int stages = range.end - range.begin;
  const RowScaleSource rows{params, work, me, first_column_of<C>(params, range.begin),
                            stages * C::kStageK};
  if constexpr (C::kWidens) {
    multiply_widened(shared, me, position, rows, sums);
  } else if constexpr (!C::kIsFine) {
    multiply_row_scaled(shared, me, stages, position, scales, rows, sums);
  } else if (params.scale_shift == 7) {
    multiply_fine<false>(shared, me, stages, position, scales, rows, sums);
  } else {
    multiply_fine<true>(shared, me, stages, position, scales, rows, sums);
  }
}

template <class C>
__device__ __forceinline__ void consume_weight_slabs(const GemmParams& params,
                                                     SharedStorage<C>& shared, Consumer me) {
  const plan::StageRange stages = my_stages<C>(params);
  RingPosition<C::kStages> position;
  ScaleReader<C> scales(shared);
  const Exchange<C> exchange(shared, params.exchange);
  wait_for_inputs(params);
  for_each_work(shared, [&](const Work& work) {
    typename C::Sums sums;
    clear<C>(sums);
    const WeightSlabEpilogue<C> epilogue(params, me, work);
    // The vote tells the compiler that a warp takes one branch.
    const bool is_extreme =
        C::kMayBeExtreme && __any_sync(~0U, footer_of(params, work.group)->is_extreme != 0);
    if constexpr (C::kHasRowScales) {
      multiply_by_rows(params, shared, work, me, stages, position, scales, sums);
    } else if constexpr (!C::kIsPacked && !C::kIsFp8) {
      multiply_plain(shared, me, stages.end - stages.begin, position, sums);
    } else if constexpr (!C::kIsPacked) {
      multiply_weight_slabs(shared, me, stages.end - stages.begin, position, scales, sums);
    } else if (is_extreme) {
      multiply_packed<true>(params, shared, me, stages, position, scales, sums);
    } else {
      multiply_packed<false>(params, shared, me, stages, position, scales, sums);
    }
    if constexpr (C::kIsFp8) scales.release();
    if (!exchange.reduce(me.warp, sums)) return false;
    epilogue.run(shared, is_extreme, sums);
    return true;
  });
  if (me.thread == 0) wait_for_staged_stores();
}

template <class C>
__device__ __forceinline__ void initialize(const GemmParams& params, SharedStorage<C>& shared,
                                           int warp) {
  namespace ptx = cuda::ptx;
  constexpr int kConsumers = C::kWarps * kWarpThreads;
  if (warp == C::kWarps && elect_one()) {
    prefetch_tensor_map(params.weights);
    prefetch_tensor_map(params.x);
  }
  if (C::kMayBeExtreme && threadIdx.x == 3 * kWarpThreads) prefetch_to_l2(params.footer);
  if (warp == 0) {
    shared.stage_ring.initialize(1, C::kWarps);
    ptx::fence_proxy_async(ptx::space_shared);
  }
  if constexpr (!C::kHasTokenSlabs) {
    if (threadIdx.x == kWarpThreads) Exchange<C>(shared, params.exchange).initialize();
  }
  if (warp == 1 && C::kHasTokenSlabs) shared.store_ring.initialize(kConsumers, kWarpThreads);
  if (warp == 2)
    shared.queue.initialize(kWarpThreads,
                            kConsumers + (C::kScaleWarps + C::kStoreWarps) * kWarpThreads);
  if (warp == 3 && C::kIsFp8)
    shared.scale_ring.initialize(C::kScaleWarps * kWarpThreads, kConsumers);
}

// make_hooks(the block's storage, a consumer warp) gives something like NoHooks, under token slabs.
template <class C, class MakeHooks>
__device__ __forceinline__ void run_block(const GemmParams& params, MakeHooks make_hooks) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(shared_bytes);
  static_assert(sizeof shared <= (228 / C::kBlocksPerSm - 1) * 1024);
  const int warp = uniform(threadIdx.x / kWarpThreads);
  initialize(params, shared, warp);
  LoaderStart start;
  if (warp == C::kWarps) start.find<C>(params);
  __syncthreads();
  if constexpr (!C::kHasTokenSlabs) Exchange<C>(shared, params.exchange).begin();
  if (warp >= C::kWarps) {
    if constexpr (C::kMovesRegisters) shrink_registers<C::kProducerRegisters>();
    if (warp == C::kWarps) {
      run_loader(params, shared, start);
    } else if (warp <= C::kWarps + C::kScaleWarps) {
      if constexpr (C::kIsFp8) run_scale_warp(params, shared);
    } else if constexpr (C::kHasTokenSlabs) {
      run_store_warp(params, shared);
    }
    if constexpr (!C::kHasTokenSlabs) Exchange<C>(shared, params.exchange).leave();
  } else {
    if constexpr (C::kMovesRegisters) grow_registers<C::kConsumerRegisters>();
    const Consumer me{warp, warp / 4, static_cast<int>(threadIdx.x % kWarpgroupThreads)};
    if constexpr (C::kHasTokenSlabs) {
      consume_token_slabs(params, shared, me, make_hooks(shared, warp));
    } else {
      consume_weight_slabs(params, shared, me);
    }
    if (blockIdx.y == 0) wait_for_prior_kernel();  // if it joined that one
  }
}

template <class C>
__global__ void __maxnreg__(C::kRegisters) gemm_kernel(const __grid_constant__ GemmParams params) {
  run_block<C>(params, [](SharedStorage<C>&, int) { return NoHooks{}; });
}

template <class C>
Kernel make_kernel() {
  return {reinterpret_cast<const void*>(gemm_kernel<C>), C::kThreads, sizeof(SharedStorage<C>)};
}

template <plan::Pairing kPairing, int... kTileIndices>
auto make_kernels(std::integer_sequence<int, kTileIndices...>) {
  return std::array{make_kernel<Config<kPairing, kTileIndices>>()...};
}

template <plan::Pairing kPairing>
std::span<const Kernel> kernels() {
  static const auto table =
      make_kernels<kPairing>(std::make_integer_sequence<int, plan::tiles(kPairing).size()>());
  return table;
}

}  // namespace blockscale::gpu::sm90
