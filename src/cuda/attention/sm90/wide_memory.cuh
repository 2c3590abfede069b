// The wide kernel's shared memory.
#pragma once

#include "core/shared_tile.h"
#include "cuda/attention/sm90/results.cuh"
#include "cuda/sm90/consumer.cuh"
#include "plan/attention_plan.h"

namespace blockscale::gpu::sm90 {

inline constexpr int kWideHeads = plan::kAttention64.heads;
inline constexpr int kWideEntries = plan::kAttention64.tile_entries;
inline constexpr int kWideStages = 2;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kStrips = attention::kEntrySize / shared_tile::kColumns;
static_assert(kWideHeads == kWideEntries && kWideEntries == shared_tile::kColumns);

// 64 rows of 64 bfloat16 values, swizzled.
struct alignas(shared_tile::kAlignment) Strip {
  uint8_t bytes[kWideEntries * shared_tile::kRowBytes];

  __device__ uint4& chunk(int row, int number) {
    return reinterpret_cast<uint4&>(bytes[shared_tile::byte_offset(row, 16 * number)]);
  }
};

// What the producer says of a tile.
struct alignas(16) TileHeader {
  float caps[kWideEntries];  // for fminf(): NaN if the entry exists, else -infinity
  int is_last;               // of its token
};

// What the scorer says of a head.
struct alignas(8) HeadFactors {
  float decay;
  float normalizer;  // after the last tile
};

struct WideMemory {
  struct Operands {
    Strip query[kStrips];
    Strip entries[kWideStages][kStrips];
  };
  union {
    Operands operands;
    Part<kWideHeads> part;
  };
  Strip weights;
  uint4 outgoing[kConsumerWarps][8][kQuarterColumns / 8 + 1];  // padded for the banks
  TileHeader headers[kWideStages];
  ListViews lists[kWarpgroupThreads / kWarpThreads];
  HeadFactors factors[kWideHeads];
  Ring<kWideStages> ring;
  uint64_t query_is_ready;
  uint64_t weights_are_ready;
};

}  // namespace blockscale::gpu::sm90
