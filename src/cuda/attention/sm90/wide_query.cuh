// Brings the wide kernel's queries into shared memory. Each consumer warp takes eight heads.
#pragma once

#include "cuda/attention/sm90/wide_memory.cuh"

namespace blockscale::gpu::sm90 {

class WideQuery {
 public:
  __device__ WideQuery(const attention::SparseProblem& problem, WideMemory& memory, int warp)
      : problem_(problem),
        memory_(memory),
        first_row_((warp & (kConsumerWarps - 1)) * kWarpHeads) {}

  // Heads that do not exist become zeros.
  __device__ void request(const Unit& unit) const {
    const uint16_t* first = query_of(problem_, unit.token, unit.first_head + row(0));
    BS_UNROLL
    for (int i = 0; i < 2 * kWarpHeads; ++i) {
      const int column = 8 * (i % 2 * kWarpThreads + lane_);
      gather_or_zero(&chunk(i / 2, i % 2), first + i / 2 * problem_.q.head_stride + column,
                     row(0) < unit.heads);
    }
    commit_copies();
  }

  __device__ void publish(const Rotation& rotation) const {
    wait_for_copies<0>();
    if (problem_.prepare_q) normalize_and_rotate(rotation);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    cuda::ptx::mbarrier_arrive(&memory_.query_is_ready);
  }

 private:
  static constexpr int kWarpHeads = kWideHeads / kConsumerWarps;
  static_assert(kWarpHeads == attention::kHeadStep);

  __device__ int row(int head) const { return first_row_ + head; }

  // A lane has eight values in each half of a head.
  __device__ uint4& chunk(int head, int half) const {
    return memory_.operands.query[half * kStrips / 2 + lane_ / 8].chunk(row(head), lane_ % 8);
  }

  __device__ void normalize_and_rotate(const Rotation& rotation) const {
    const bool is_rotary = lane_ / 8 == kStrips / 2 - 1;
    float cosines[4];
    float sines[4];
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      cosines[i] = rotation.cosine(lane_ % 8 * 4 + i);
      sines[i] = rotation.sine(lane_ % 8 * 4 + i);
    }
    uint4 heads[kWarpHeads][2];
    BS_UNROLL
    for (int i = 0; i < 2 * kWarpHeads; ++i) heads[i / 2][i % 2] = chunk(i / 2, i % 2);
    BS_UNROLL
    for (int head = 0; head < kWarpHeads; ++head) {
      const auto [low, high] = heads[head];
      uint32_t pairs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      float2 values[8];
      float2 squares = {};
      BS_UNROLL
      for (int i = 0; i < 8; ++i) {
        values[i] = unpack_pair(pairs[i]);
        squares = {fmaf(values[i].x, values[i].x, squares.x),
                   fmaf(values[i].y, values[i].y, squares.y)};
      }
      const float sum = sum_over<kWarpThreads>(squares.x + squares.y);
      const float factor = rsqrtf(sum * (1.0F / attention::kEntrySize) + problem_.norm_eps);
      BS_UNROLL
      for (int i = 0; i < 8; ++i) {
        float2 two = {values[i].x * factor, values[i].y * factor};
        if (i >= 4 && is_rotary) attention::rotate(two.x, two.y, cosines[i % 4], sines[i % 4]);
        pairs[i] = bf16_pair(two.x, two.y);
      }
      chunk(head, 0) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      chunk(head, 1) = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
  }

  const attention::SparseProblem& problem_;
  WideMemory& memory_;
  const int first_row_;
  const int lane_ = fresh_lane();
};

}  // namespace blockscale::gpu::sm90
