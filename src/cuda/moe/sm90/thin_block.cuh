// A block of either kernel for thin expert layers: its warps, its barriers and its shared memory.
//
// Two warpgroups multiply. Each has a ring, which one thread of a further warp fills.
#pragma once

#include "cuda/moe/sm90/thin_params.h"
#include "cuda/sm90/consumer.cuh"
#include "cuda/sm90/ring.cuh"

namespace blockscale::gpu::sm90::thin_experts {

using Launch = plan::ThinMoeLaunch;
using thin_moe::kMaxSlots;
using thin_moe::kMaxTokens;
using thin_moe::Tile;

inline constexpr int kConsumers = Launch::kWarpgroups * kWarpgroupThreads;
inline constexpr int kConsumerWarps = kConsumers / kWarpThreads;
inline constexpr int kThreads = kConsumers + Launch::kWarpgroups * kWarpThreads;
// A quarter of an SM has registers for five such warps, so two blocks fit.
inline constexpr int kRegisters = 96;

// The warps that stage one input together, and what they keep of it.
struct Team {
  static constexpr int kWarpPieces = 4;

  uint32_t maxima[2][kConsumerWarps * kWarpPieces];
  float scales[kMaxTokens];
};

struct Header {
  Tile tiles[thin_moe::kMaxPairs];
  thin_moe::Choice choices[kMaxTokens];
  float weights[kMaxTokens][kMaxSlots];
  std::int8_t rows[kMaxTokens][kMaxSlots];  // of h, or -1
  int2 warp_counts[4];                      // of tiles and rows
  int tile_count;
  int row_count;
  Team teams[Launch::kWarpgroups];
  Ring<Launch::kMaxSlots> rings[Launch::kWarpgroups];
  uint64_t has_tiles;
  uint64_t has_results;
  uint64_t has_maxima;  // of x
};
static_assert(sizeof(Header) <= Launch::kHeaderBytes);

// For long waits. Without a time, the polling would take issue slots from the warps that work.
__device__ __forceinline__ void sleep_until(uint64_t& barrier, uint32_t phase) {
  while (!cuda::ptx::mbarrier_try_wait_parity(&barrier, phase, 2000U)) {
  }
}

struct Block {
  Header& header;
  uint8_t* slots;  // of this warp's ring
  uint8_t* input;
  uint8_t* rest;
  int warp;
  int warpgroup;  // that this warp belongs to, or loads for

  __device__ Block(const Launch& launch, uint8_t* memory)
      : header(*reinterpret_cast<Header*>(memory)), warp(uniform(threadIdx.x / kWarpThreads)) {
    warpgroup = is_loader() ? warp - kConsumerWarps : warp / 4;
    slots = memory + Launch::kHeaderBytes + warpgroup * launch.slots * Launch::kSlotBytes;
    input = memory + launch.input_offset();
    rest = input + launch.input_bytes;
  }

  __device__ bool is_loader() const { return warp >= kConsumerWarps; }
  __device__ Ring<Launch::kMaxSlots>& ring() const { return header.rings[warpgroup]; }

  __device__ void meet_consumers() const { named_barrier(1, kConsumers); }
  // A number from a register would reserve all sixteen barriers.
  __device__ void meet_warpgroup() const {
    warpgroup == 0 ? named_barrier(2, kWarpgroupThreads) : named_barrier(3, kWarpgroupThreads);
  }

  __device__ void wait_for_tiles() const { sleep_until(header.has_tiles, 0); }

  __device__ void wait_for_results() const {
    namespace ptx = cuda::ptx;
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &header.has_results,
                                          0)) {
    }
  }

  // Afterwards, the barriers of the whole cluster are ready.
  __device__ void initialize(const Params& params) const {
    namespace ptx = cuda::ptx;
    if (is_loader()) {
      if (params.is_shared_fp8() && elect_one()) prefetch_tensor_map(params.shared_map);
      ring().initialize(1, kWarpgroupThreads);
      ptx::fence_proxy_async(ptx::space_shared);
    }
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(&header.has_tiles, kWarpgroupThreads);
      ptx::mbarrier_init(&header.has_results, 1);
      ptx::mbarrier_init(&header.has_maxima, kConsumers + 0);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncthreads();
    if (params.launch.cluster > 1) {
      ptx::barrier_cluster_arrive(ptx::sem_relaxed);
      ptx::barrier_cluster_wait();
    }
  }

  // For racecheck: no warp exits while others are at a named barrier.
  __device__ void finish() const {
    __syncwarp();
    __syncthreads();
  }
};

__device__ __forceinline__ int warpgroup_thread() { return threadIdx.x % kWarpgroupThreads; }

// A thread's sums[4 j + 2 r + t] is for row r of the slab's pair number thread / 4, and for this
// row of the input, with n = 2 j + t.
__device__ __forceinline__ int input_row(int n) { return n / 2 * 8 + lane_index() % 4 * 2 + n % 2; }

__device__ __forceinline__ constexpr int sum_index(int n, int r) {
  return n / 2 * 4 + 2 * r + n % 2;
}

}  // namespace blockscale::gpu::sm90::thin_experts
