// The loader warps of an expert kernel that picks its rows of x out of the tokens' rows.
//
// TMA cannot follow a list, so two warps copy 16 bytes a lane. wgmma sees such copies only after a
// proxy fence. The warp that announces the work makes it, so neither they nor the consumers wait.
#pragma once

#include "cuda/moe/sm90/loaders.cuh"

namespace blockscale::gpu::sm90 {

// It announces a piece of work before it passes on the last one's stages, so the pickers run ahead.
template <class C>
__device__ __forceinline__ void run_relay(const ExpertParams& params, ExpertStorage<C>& shared) {
  ExpertWalk<C> walk(params);
  wait_for_prior_kernel();
  walk.start();
  if (lane_index() == 0) shared.schedule = walk.schedule;
  StagePosition position;
  int stages = 0;
  for (RingPosition<kExpertQueueSlots> entry;; entry.advance()) {
    const ExpertWork work = walk.next();
    shared.queue.wait_until_empty(entry);
    announce(params, work, walk.slabs_of(work), shared.slots[entry.slot],
             &shared.queue.full[entry.slot]);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      while (!cuda::ptx::mbarrier_try_wait_parity(&shared.picked[position.slot], position.phase)) {
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      shared.stage_ring.mark_full(position);
      position.advance(walk.schedule.slots);
    }
    if (work.tile.rows == 0) return;
    stages = walk.schedule.stages;
  }
}

// A thread has the same 16 bytes of each octet of rows, and keeps two tokens in a register. There
// is a loop for each width: with a branch or a predicate for each copy, it would lag the tensor
// cores.
template <class C, int kSteps = 1>
__device__ __forceinline__ void pick_tile(const ExpertParams& params, ExpertStorage<C>& shared,
                                          int first_row, int rows, StagePosition& position) {
  constexpr int kRowThreads = kPickers / 8;
  static_assert(kRowThreads * 16 == C::kBlockRowBytes && C::kRowStep == 16);
  if constexpr (kSteps < C::kWidthCount) {
    if (rows > kSteps * C::kRowStep)
      return pick_tile<C, kSteps + 1>(params, shared, first_row, rows, position);
  }
  const int row = threadIdx.x % kPickers / kRowThreads;
  const int byte = threadIdx.x % kRowThreads * 16;
  const uint16_t* list = params.row_tokens + first_row + row;
  uint32_t tokens[kSteps];
  BS_UNROLL
  for (int i = 0; i < kSteps; ++i) tokens[i] = list[16 * i] | uint32_t{list[16 * i + 8]} << 16;
  // Beyond the last tile, the list may hold anything.
  tokens[kSteps - 1] = __vminu2(tokens[kSteps - 1], params.last_token * 0x10001);
  const uint8_t* source = params.x + byte;
#pragma unroll 1
  for (int left = shared.schedule.stages; left > 0; --left, source += C::kBlockRowBytes) {
    shared.stage_ring.wait_until_empty(position);
    uint8_t* target = shared.ring + position.slot * shared.schedule.stage_bytes +
                      shared_tile::byte_offset(row, byte);
    const uint32_t stride = shared.schedule.stages * C::kBlockRowBytes;
    pin(tokens);
    BS_UNROLL
    for (int octet = 0; octet < 2 * kSteps; ++octet) {
      const uint32_t token = octet % 2 == 0 ? tokens[octet / 2] & 0xFFFF : tokens[octet / 2] >> 16;
      copy_or_zero(target + octet * shared_tile::kAlignment, source + uint64_t{token} * stride,
                   true);
    }
    arrive_after_words(&shared.picked[position.slot]);
    position.advance(shared.schedule.slots);
  }
}

template <class C>
__device__ __forceinline__ void run_picker(const ExpertParams& params, ExpertStorage<C>& shared) {
  wait_for_prior_kernel();
  StagePosition position;
  for (RingPosition<kExpertQueueSlots> entry;; entry.advance()) {
    shared.queue.wait_until_full(entry);
    const RowTile& tile = shared.slots[entry.slot].work.tile;
    const int rows = uniform(tile.rows);
    if (rows == 0) break;
    pick_tile(params, shared, tile.first_row, rows, position);
    shared.queue.mark_empty(entry);
  }
  commit_copies();
  wait_for_copies<0>();
}

}  // namespace blockscale::gpu::sm90
