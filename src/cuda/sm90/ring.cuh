// A ring of slots in shared memory that one side fills and the other empties.
#pragma once

#include <cuda/ptx>

#include "cuda/ptx/sm90.cuh"

namespace blockscale::gpu::sm90 {

inline constexpr int kWarpThreads = 32;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpThreads); }

// Tells the compiler that all lanes of a warp have this value, and so take one branch on it.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

template <int kSlots>
struct RingPosition {
  int slot = 0;
  uint32_t phase = 0;

  static __device__ RingPosition after(uint32_t steps) {
    static_assert((kSlots & (kSlots - 1)) == 0, "steps may wrap around");
    return {static_cast<int>(steps % kSlots), steps / kSlots % 2};
  }

  // The ring may use fewer slots than it has.
  __device__ void advance(int slots = kSlots) {
    if (++slot == slots) {
      slot = 0;
      phase ^= 1;
    }
  }
};

template <int kSlots>
struct Ring {
  using Position = RingPosition<kSlots>;

  uint64_t full[kSlots];
  uint64_t empty[kSlots];

  // A whole warp calls this. One lane does it all: with an address a lane, each would take a fence.
  __device__ void initialize(int fillers, int emptiers) {
    if (!elect_one()) return;
    BS_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      cuda::ptx::mbarrier_init(&full[slot], fillers);
      cuda::ptx::mbarrier_init(&empty[slot], emptiers);
    }
  }

  __device__ bool is_full(Position at) {
    return cuda::ptx::mbarrier_test_wait_parity(&full[at.slot], at.phase);
  }
  __device__ void wait_until_full(Position at) { wait(full[at.slot], at.phase); }
  __device__ void wait_until_empty(Position at) { wait(empty[at.slot], at.phase ^ 1); }

  // For long waits beside busy warps, from which polling would take a sixth of the issue slots.
  __device__ void sleep_until_empty(Position at) {
    constexpr uint32_t kNanoseconds = 1'000'000;
    while (!cuda::ptx::mbarrier_try_wait_parity(&empty[at.slot], at.phase ^ 1, kNanoseconds + 0)) {
    }
  }

  // Each thread counts. If one lane spoke for its warp, racecheck could not follow.
  //
  // An arrival can overtake plain loads, and does when stores back up. So a slot that TMA refills
  // is marked empty only after an instruction has used what was read from it.
  __device__ void mark_full(Position at) { cuda::ptx::mbarrier_arrive(&full[at.slot]); }
  __device__ void mark_empty(Position at) { cuda::ptx::mbarrier_arrive(&empty[at.slot]); }

 private:
  static __device__ void wait(uint64_t& barrier, uint32_t phase) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&barrier, phase)) {
    }
  }
};

}  // namespace blockscale::gpu::sm90
