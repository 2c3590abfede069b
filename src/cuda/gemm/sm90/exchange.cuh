// Adds up a tile whose K is split over a cluster, as plan::Exchange lays out.
//
// Every thread arrives on the cluster barrier once its block's inbox is free: at the start if the
// inbox fits in the staging area, else when it has finished with the ring or has exited. After that
// barrier, senders write their sums into the owners' inboxes, which counts on `received`.
#pragma once

#include <cuda/ptx>

#include "cuda/gemm/sm90/config.cuh"
#include "cuda/ptx/sm90.cuh"

namespace blockscale::gpu::sm90 {

template <class C>
class Exchange {
 public:
  __device__ Exchange(SharedStorage<C>& shared, const plan::Exchange& plan)
      : shared_(shared), plan_(plan) {}

  // One thread calls this, before the block's first barrier.
  __device__ void initialize() const {
    namespace ptx = cuda::ptx;
    if (plan_.split == 1) return;
    ptx::mbarrier_init(&shared_.received, 1);
    arrive_expecting(&shared_.received, plan_.slots_of(blockIdx.x) * uint32_t{sizeof(Slot)});
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }

  // All threads call this. Under compute-sanitizer, those that arrive wait for the rest of their
  // block, so consumers must not arrive alone while the loader still needs them.
  __device__ void begin() const {
    if (plan_.split > 1 && spares_ring()) cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
  }

  // Threads that hold no sums end with this.
  __device__ void leave() const {
    if (plan_.split > 1 && spares_ring()) cuda::ptx::barrier_cluster_wait();
  }

  // Returns whether this warp now holds whole sums.
  __device__ bool reduce(int warp, typename C::Sums& sums) const {
    if (plan_.split == 1) return true;
    if (!spares_ring()) cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
    const bool is_owner = plan_.owner(warp) == static_cast<int>(blockIdx.x);
    is_owner ? receive(warp, sums) : send(warp, sums);
    return is_owner;
  }

 private:
  static constexpr int kQuads = C::kTokens / 8;
  using Slot = float4[C::kSlabs * kQuads][kWarpThreads];
  static_assert(sizeof(Slot) == C::kWarpSumBytes);

  __device__ Slot* inbox() const { return reinterpret_cast<Slot*>(&shared_); }
  __device__ bool spares_ring() const {
    return plan_.slots_of(0) * sizeof(Slot) <= sizeof(shared_.staging);
  }

  __device__ void send(int warp, const typename C::Sums& sums) const {
    const int owner = plan_.owner(warp);
    const uint32_t slot = address_in_rank(
        &inbox()[plan_.slot(warp, blockIdx.x)][0][threadIdx.x % kWarpThreads], owner);
    const uint32_t received = address_in_rank(&shared_.received, owner);
    BS_UNROLL
    for (int i = 0; i < C::kSlabs * kQuads; ++i) {
      const float* quad = &sums[i / kQuads][i % kQuads * 4];
      store_to_rank(slot + i * kWarpThreads * sizeof(float4), {quad[0], quad[1], quad[2], quad[3]},
                    received);
    }
  }

  __device__ void receive(int warp, typename C::Sums& sums) const {
    namespace ptx = cuda::ptx;
    const Slot* slots = inbox() + plan_.first_slot(warp);
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &shared_.received,
                                          0)) {
    }
#pragma unroll 1
    for (int sender = 0; sender < plan_.split - 1; ++sender) {
      BS_UNROLL
      for (int i = 0; i < C::kSlabs * kQuads; ++i) {
        const float4 part = slots[sender][i][threadIdx.x % kWarpThreads];
        float* quad = &sums[i / kQuads][i % kQuads * 4];
        quad[0] += part.x, quad[1] += part.y, quad[2] += part.z, quad[3] += part.w;
      }
    }
  }

  SharedStorage<C>& shared_;
  const plan::Exchange& plan_;
};

}  // namespace blockscale::gpu::sm90
