// The main loop for packed FP4 weights, which are decoded in registers and are wgmma's A operand.
//
// A consumer decodes one batch while the tensor cores multiply the one before. Weight bytes bound
// the loop up to about 64 tokens, tensor cores beyond.
#pragma once

#include "core/gemm/slab_e4m3.h"
#include "core/shared_tile.h"
#include "cuda/device/pairs.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/sm90/consumer.cuh"

namespace blockscale::gpu::sm90 {

template <class C>
struct PackedBatch {
  uint2 codes[C::kSlabs][C::kBatchUnits];
  uint32_t scales[C::kSlabs][C::kBatchUnits];
};

template <class C>
using DecodedBatch = uint32_t[C::kBatchSteps][C::kSlabs][4];

template <class C>
__device__ __forceinline__ PackedBatch<C> read_batch(const typename C::StageWeights& weights,
                                                     Consumer me, int batch) {
  PackedBatch<C> packed;
  BS_UNROLL
  for (int s = 0; s < C::kSlabs; ++s) {
    BS_UNROLL
    for (int u = 0; u < C::kBatchUnits; ++u) {
      const auto& unit = weights[me.warpgroup * C::kSlabs + s][batch * C::kBatchUnits + u];
      packed.codes[s][u] = reinterpret_cast<const uint2*>(unit.codes)[me.thread];
      packed.scales[s][u] = unit.scales[me.thread / 4];
    }
  }
  return packed;
}

template <class C>
__device__ __forceinline__ void decode_batch(const PackedBatch<C>& packed, bool is_extreme,
                                             DecodedBatch<C>& a) {
  BS_UNROLL
  for (int step = 0; step < C::kBatchSteps; ++step) {
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      const uint2 codes = packed.codes[s][step / C::kUnitSteps];
      const uint32_t scales = packed.scales[s][step / C::kUnitSteps];
      if constexpr (C::kIsFp8) {
        slab::e4m3::decode(codes.x, codes.y, scales, is_extreme, a[step][s]);
      } else {
        decode_word(step % 2 == 0 ? codes.x : codes.y,
                    slab::Codec<C::Unit::Traits::kFormat>::multipliers(scales, step % 2),
                    is_extreme, a[step][s]);
      }
      pin(a[step][s]);
    }
  }
}

template <class C>
__device__ __forceinline__ void multiply_batch(const DecodedBatch<C>& a, uint64_t x_descriptor,
                                               int batch, bool accumulate, typename C::Sums& sums) {
  wgmma_fence();
  BS_UNROLL
  for (int step = 0; step < C::kBatchSteps; ++step) {
    const int byte = (batch * C::kBatchSteps + step) * kStepBytes;
    const int offset =
        byte / shared_tile::kRowBytes * sizeof(typename C::Box) + byte % shared_tile::kRowBytes;
    BS_UNROLL
    for (int s = 0; s < C::kSlabs; ++s) {
      if constexpr (C::kIsFp8) {
        wgmma_e4m3(sums[s], a[step][s], x_descriptor + offset / 16, accumulate || byte > 0);
      } else {
        wgmma_bf16(sums[s], a[step][s], x_descriptor + offset / 16, accumulate || byte > 0);
      }
    }
  }
  wgmma_commit();
}

// Walks through one tile's stages. Between two calls, the next stage's first batch is decoded
// already. `Stages` is the kernel's own way through its ring.
template <bool kIsExtreme, class C, class Stages>
class PackedLoop {
 public:
  __device__ PackedLoop(Stages& ring, Consumer me, int stages)
      : ring_(ring), me_(me), remaining_(stages) {
    if constexpr (Stages::kLooksAhead) {
      ring_.wait();
      packed_ = read_batch<C>(ring_.weights(), me_, 0);
    }
    open_stage();
  }

  // The tensor cores' own sums over that many stages.
  __device__ __forceinline__ void sum(int stages, typename C::Sums& sums, bool adds = false) {
    int prior_slot = 0;
    // Given a path around this loop, ptxas would define the sums on it and serialize wgmma.
    int stage = 0;
#pragma unroll 1
    do {
      const uint64_t x = ring_.x();
      BS_UNROLL
      for (int batch = 0; batch < C::kStageBatches; ++batch) {
        if (batch > 0) decode(batch);
        multiply_batch<C>(decoded_[batch % 2], x, batch, adds || stage > 0, sums);
        wgmma_wait<1>();
        if (batch == 0 && stage > 0) ring_.release(prior_slot);
      }
      prior_slot = ring_.slot();
      ring_.advance();
      if (--remaining_ > 0 || Stages::kLooksAhead) open_stage();
    } while (++stage < stages);
    wgmma_wait<0>();
    ring_.release(prior_slot);
    BS_UNROLL
    for (auto& slab_sums : sums) pin(slab_sums);
  }

 private:
  __device__ __forceinline__ void open_stage() {
    if constexpr (!Stages::kLooksAhead) {
      ring_.wait();
      packed_ = read_batch<C>(ring_.weights(), me_, 0);
    }
    decode(0);
    if constexpr (Stages::kLooksAhead) ring_.look_ahead(remaining_ > 1);
  }

  __device__ __forceinline__ void decode(int batch) {
    const PackedBatch<C> current = packed_;
    const int next = (batch + 1) % C::kStageBatches;
    if constexpr (Stages::kLooksAhead) {
      packed_ = read_batch<C>(next > 1 ? ring_.weights() : ring_.weights_ahead(), me_, next);
    } else if (next > 0) {
      packed_ = read_batch<C>(ring_.weights(), me_, next);
    }
    decode_batch(current, kIsExtreme, decoded_[batch % 2]);
  }

  Stages& ring_;
  Consumer me_;
  int remaining_;  // stages, the open one included
  PackedBatch<C> packed_;
  DecodedBatch<C> decoded_[2];
};

}  // namespace blockscale::gpu::sm90
