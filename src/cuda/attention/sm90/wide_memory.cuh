// The wide kernel's shared memory.
#pragma once

#include "core/shared_tile.h"
#include "cuda/attention/sm90/codes.cuh"
#include "cuda/attention/sm90/results.cuh"
#include "cuda/sm90/consumer.cuh"

namespace blockscale::gpu::sm90 {

inline constexpr int kWideHeads = plan::kAttention64.heads;
inline constexpr int kWideStages = 2;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kProducerThreads = 4 * kTileEntries;
static_assert(kWideHeads == kTileEntries && kTileEntries == shared_tile::kColumns);

// 64 rows of 64 bfloat16 values, swizzled.
struct alignas(shared_tile::kAlignment) Strip {
  uint8_t bytes[kTileEntries * shared_tile::kRowBytes];

  __device__ uint4& chunk(int row, int number) {
    return reinterpret_cast<uint4&>(bytes[shared_tile::byte_offset(row, 16 * number)]);
  }
};

// What the scorer says of a head.
struct alignas(8) HeadFactors {
  float decay;
  float normalizer;  // after the last tile
};

struct alignas(16) TileHeader {
  float caps[kTileEntries];  // for fminf(): NaN if the entry exists, else -infinity
  HeadFactors factors[kWideHeads];
  bool has_gaps[kProducerThreads / kWarpThreads];
  int is_last;  // of its token
};

using OutgoingRows = uint4[8][kQuarterColumns / 8 + 1];  // padded for the banks

struct WideMemory {
  struct Operands {
    Strip query[kStrips];
    Strip entries[kWideStages][kStrips];
  };
  union {
    Operands operands;
    HeadSums<8> part[kWideHeads];  // if a cluster splits the token
  };
  Strip weights;
  OutgoingRows outgoing[kConsumerWarps];
  TileHeader headers[kWideStages];
  Tiles tiles[kProducerThreads / kWarpThreads];  // a producer has no registers for them
  Ending<kWideHeads> ending;
  Ring<kWideStages> ring;
  uint64_t query_is_ready;
  uint64_t decays_are_ready[kWideStages];
  uint64_t weights_are_ready;
};

}  // namespace blockscale::gpu::sm90
