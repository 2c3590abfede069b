// The fused expert kernel: either product of the expert layer, on rows that are sorted by expert.
//
// One persistent block an SM, which follows plan::ExpertSchedule. It differs from the GEMM in what
// is settled on the device: each tile of rows picks the main loop of its own width, and the widest
// tile sets the size and number of the stages. Two rings join the consumers to the loaders:
//
// - queue: the next piece of work, with its scales.
// - stage_ring: weights from one loader, x and its block scales from the other.
//
// Weight bytes bound narrow kernels, tensor cores broad ones.
#pragma once

#include "cuda/moe/sm90/epilogue.cuh"
#include "cuda/moe/sm90/fp8_weights.cuh"
#include "cuda/moe/sm90/loaders.cuh"
#include "cuda/moe/sm90/picker.cuh"
#include "cuda/sm90/packed_loop.cuh"
#include "cuda/sm90/turns.cuh"

namespace blockscale::gpu::sm90 {

// A warpgroup's way through the stages, for PackedLoop.
template <class C>
class ExpertStages {
 public:
  static constexpr bool kLooksAhead = false;

  __device__ ExpertStages(ExpertStorage<C>& shared, Consumer me)
      : turns(me.warpgroup),
        shared_(shared),
        slots_(uniform(shared.schedule.slots)),
        stage_bytes_(uniform(shared.schedule.stage_bytes)),
        part_(C::kIsNarrow ? me.warpgroup & (uniform(shared.schedule.split()) - 1) : 0),
        boxes_(C::kBlockBoxes << (C::kIsNarrow ? uniform(shared.schedule.split_shift) : 0)),
        weight_offset_(uniform(shared.schedule.weight_offset) +
                       me.warpgroup * sizeof(typename C::StageWeights)) {}

  __device__ int part() const { return part_; }
  __device__ int split() const { return boxes_ / C::kBlockBoxes; }
  __device__ int slot() const { return position_.slot; }
  __device__ void wait() { shared_.stage_ring.wait_until_full(position_); }
  __device__ void advance() { position_.advance(slots_); }
  __device__ void release(int slot) { shared_.stage_ring.mark_empty({slot}); }

  __device__ uint64_t x() const {
    const uint32_t offset = start() + part_ * C::kBlockBoxes * shared_tile::kAlignment;
    return shared_tile::descriptor(shared_address(shared_.ring), offset >> 4, boxes_);
  }
  __device__ const typename C::StageWeights& weights() const {
    return *reinterpret_cast<const typename C::StageWeights*>(shared_.ring + start() +
                                                              weight_offset_);
  }
  __device__ uint64_t fp8_weights() const {
    return shared_tile::descriptor(shared_address(shared_.ring), (start() + weight_offset_) >> 4);
  }
  __device__ const float* scales() const {
    return reinterpret_cast<const float*>(shared_.ring + start() +
                                          scale_offset(shared_.schedule, part_, position_.phase));
  }

  // The epilogue's barriers come first.
  const Turns<C::kHasFp8Weights && !C::kIsNarrow ? C::kWarpgroups : 1, 1 + C::kWarpgroups> turns;

 private:
  __device__ uint32_t start() const { return position_.slot * stage_bytes_; }

  ExpertStorage<C>& shared_;
  StagePosition position_;
  int slots_;
  int stage_bytes_;
  int part_;
  int boxes_;  // for each 8 rows
  int weight_offset_;
};

// FP8 tensor cores keep only about 14 bits of a sum, so float32 takes over at each block scale, or
// after kCoarseColumns.
//
// No wgmma stays in flight from one stage to the next. ptxas would reserve its registers for the
// whole kernel, and do so for each width.
template <bool kIsExtreme, class L, class Stages>
__device__ __forceinline__ void multiply_rows(Stages& stages, Consumer me, int count,
                                              typename L::Sums& sums) {
  constexpr int kPeriod = L::kHasBlockScales ? 1 : kCoarseColumns / plan::kExpertBlockK;
  PackedLoop<kIsExtreme, L, Stages> loop(stages, {me.warp, 0, me.thread}, count);
  typename L::Sums part = {};
  int stage = 0;
#pragma unroll 1
  do {
    const float* scales = L::kHasBlockScales ? stages.scales() : nullptr;
    loop.sum(1, L::kIsFp8 ? part : sums, !L::kIsFp8 || stage % kPeriod != 0);
    ++stage;
    if constexpr (L::kHasBlockScales) {
      add_scaled<L>(part, scales, sums);
    } else if (L::kIsFp8 && (stage % kPeriod == 0 || stage == count)) {
      BS_UNROLL
      for (int i = 0; i < L::kWidth / 2; ++i) sums[0][i] += part[0][i];
    }
  } while (stage < count);
}

// Picks the narrowest loop that holds the rows. Extreme weights are rare, and get few loops.
template <class C, bool kIsExtreme, int kIndex = 0>
__device__ __forceinline__ void multiply_tile(ExpertStages<C>& stages, Consumer me, int count,
                                              int rows, const ExpertSlot<C>& slot,
                                              typename C::Sums& sums) {
  using L = ExpertLoopConfig<C, kIndex>;
  constexpr bool kIsLast = kIndex + 1 == C::kWidthCount;
  constexpr bool kIsCompiled = !kIsExtreme || kIsLast || kIndex % 4 == 1;
  if constexpr (kIsCompiled) {
    if (kIsLast || __any_sync(~0U, rows <= L::kWidth)) {
      typename L::Sums own = {};
      if constexpr (C::kHasFp8Weights) {
        const int slab = me.warpgroup >> (C::kIsNarrow ? __ffs(stages.split()) - 1 : 0);
        multiply_fp8_rows<L>(stages, count, slot.weight_scales[slab], own);
      } else {
        multiply_rows<kIsExtreme, L>(stages, me, count, own);
      }
      BS_UNROLL
      for (int j = 0; j < C::kMostRows / 8; ++j) {
        const float2 scales =
            reinterpret_cast<const float2*>(slot.row_scales)[j * 4 + me.thread % 4];
        BS_UNROLL
        for (int i = 4 * j; i < 4 * j + 4; ++i)
          sums[i] = 8 * j < L::kWidth ? own[0][i] * (i % 2 == 0 ? scales.x : scales.y) : 0;
      }
      return;
    }
  }
  if constexpr (!kIsLast)
    multiply_tile<C, kIsExtreme, kIndex + 1>(stages, me, count, rows, slot, sums);
}

// Adds up the warpgroups that share a slab, in their order. The first one gets the sums.
template <class C>
__device__ __forceinline__ void add_parts(ExpertStorage<C>& shared, Consumer me, int part, int rows,
                                          typename C::Sums& sums) {
  const plan::ExpertSchedule& schedule = shared.schedule;
  const int split = schedule.split();
  const int stride = schedule.inbox_bytes() / sizeof(float4);
  float4* mine = reinterpret_cast<float4*>(shared.ring + C::kRingBytes) -
                 (C::kWarpgroups - me.warpgroup) * stride + me.thread;
  const auto meet = [&] { named_barrier(1 + me.warpgroup - part, split * kWarpgroupThreads); };
  meet();  // the last sums have been read
  BS_UNROLL
  for (int j = 0; j < C::kMostRows / 8; ++j) {
    if (part == 0 || 8 * j >= rows) break;
    mine[j * kWarpgroupThreads] = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
  }
  meet();
  BS_UNROLL
  for (int j = 0; j < C::kMostRows / 8; ++j) {
    if (part != 0 || 8 * j >= rows) break;
    BS_UNROLL
    for (int other = 1; other < C::kWarpgroups; ++other) {
      if (other >= split) continue;
      const float4 four = mine[other * stride + j * kWarpgroupThreads];
      sums[4 * j] += four.x, sums[4 * j + 1] += four.y, sums[4 * j + 2] += four.z,
          sums[4 * j + 3] += four.w;
    }
  }
}

template <class C>
__device__ __forceinline__ void consume_experts(const ExpertParams& params,
                                                ExpertStorage<C>& shared, Consumer me) {
  wait_for_prior_kernel();
  RingPosition<kExpertQueueSlots> entry;
  shared.queue.wait_until_full(entry);
  ExpertStages<C> stages(shared, me);
  for (int turn = 0;; entry.advance()) {
    shared.queue.wait_until_full(entry);
    const ExpertSlot<C>& slot = shared.slots[entry.slot];
    const int rows = uniform(slot.work.tile.rows);
    if (rows == 0) return stages.turns.end();
    const int shift = C::kIsNarrow ? shared.schedule.split_shift : 0;
    const int count = uniform(shared.schedule.stages);
    ExpertEpilogue<C> epilogue(params, slot, me, me.warpgroup >> shift);
    typename C::Sums sums;
    if (C::kMayBeExtreme && uniform(slot.footer.is_extreme) != 0) {
      multiply_tile<C, C::kMayBeExtreme>(stages, me, count, rows, slot, sums);
    } else {
      multiply_tile<C, false>(stages, me, count, rows, slot, sums);
    }
    if (shift > 0) add_parts(shared, me, stages.part(), rows, sums);
    if (stages.part() == 0) epilogue.run(shared, turn, sums);
    shared.queue.mark_empty(entry);
  }
}

template <class C>
__device__ __forceinline__ void initialize_experts(const ExpertParams& params,
                                                   ExpertStorage<C>& shared, int warp) {
  if (!C::kPicksRows && warp == C::kWarps && elect_one()) {
    for (int i = 0; i < (C::kIsNarrow ? 3 : 2); ++i) prefetch_tensor_map(params.boxes[i]);
    if (C::kHasFp8Weights) prefetch_tensor_map(params.fp8.map);
  }
  constexpr int kConsumers = C::kWarps * kWarpThreads;
  // Each loader arrives once, and for its small copies also with every lane. The relay arrives with
  // every lane.
  constexpr int kXArrivals =
      C::kPicksRows ? kWarpThreads : 1 + (C::kHasBlockScales ? kWarpThreads : 0);
  if (warp == 0) shared.stage_ring.initialize(1 + kXArrivals, kConsumers);
  if (warp == 1)
    shared.queue.initialize(1 + (C::kHasFp8Weights ? 2 : 1) * kWarpThreads,
                            kConsumers + (C::kPicksRows ? kPickers : 0));
  if (C::kPicksRows && warp == 2 && elect_one()) {
    for (uint64_t& barrier : shared.picked) cuda::ptx::mbarrier_init(&barrier, kPickers);
  }
  if (threadIdx.x < C::kMostRows) {
    for (auto& slot : shared.slots) slot.row_scales[threadIdx.x] = 1;
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
}

template <class C>
__global__ void __maxnreg__(C::kRegisters)
    experts_kernel(const __grid_constant__ ExpertParams params) {
  extern __shared__ __align__(shared_tile::kAlignment) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<ExpertStorage<C>*>(shared_bytes);
  static_assert(sizeof shared <= 227 * 1024);
  const int warp = uniform(threadIdx.x / kWarpThreads);
  initialize_experts(params, shared, warp);
  if (warp >= C::kWarps) {
    if constexpr (!C::kIsNarrow) shrink_registers<C::kLoaderRegisters>();
    if (warp == C::kWarps) run_weight_loader(params, shared);
    if constexpr (C::kPicksRows) {
      if (warp == C::kWarps + 1) run_relay(params, shared);
      if (warp > C::kWarps + 1) run_picker(params, shared);
    } else {
      if (warp == C::kWarps + 1) run_x_loader(params, shared);
    }
    if constexpr (C::kHasFp8Weights) {
      if (warp == C::kWarps + 2) run_scale_loader(params, shared);
    }
  } else {
    if constexpr (!C::kIsNarrow) grow_registers<C::kConsumerRegisters>();
    consume_experts(params, shared,
                    {warp, warp / 4, static_cast<int>(threadIdx.x % kWarpgroupThreads)});
  }
}

template <class C>
Kernel describe_kernel() {
  return {reinterpret_cast<const void*>(experts_kernel<C>), C::kThreads, sizeof(ExpertStorage<C>)};
}

template <plan::Pairing kPairing, bool kHasBlockScales>
Kernel expert_kernel(plan::Breadth breadth) {
  return breadth == plan::Breadth::kNarrow
             ? describe_kernel<ExpertConfig<kPairing, kHasBlockScales, plan::Breadth::kNarrow>>()
             : describe_kernel<ExpertConfig<kPairing, kHasBlockScales, plan::Breadth::kBroad>>();
}

}  // namespace blockscale::gpu::sm90
