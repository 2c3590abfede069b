// The narrow kernel's sizes, and its shared memory.
#pragma once

#include "core/shared_tile.h"
#include "cuda/attention/sm90/codes.cuh"
#include "cuda/attention/sm90/results.cuh"
#include "cuda/sm90/consumer.cuh"

namespace blockscale::gpu::sm90 {

inline constexpr int kOctet = 8;
inline constexpr int kNarrowStages = 2;
inline constexpr int kWorkers = kStrips;  // warps
inline constexpr int kWorkerThreads = kWorkers * kWarpThreads;
inline constexpr int kStepValues = 16;  // of K, in one instruction
inline constexpr int kStripSteps = kStripColumns / kStepValues;
inline constexpr int kGroupEntries = 16;  // that one warp copies, and two score
inline constexpr int kGroups = kTileEntries / kGroupEntries;

using NarrowSums = HeadSums<4>;

__device__ __forceinline__ void wait_for_workers() { named_barrier(1, kWorkerThreads); }

// 64 values of 16 bits for each head, swizzled.
template <int kHeads>
struct HeadRows {
  alignas(shared_tile::kRowBytes) uint8_t bytes[kHeads * shared_tile::kRowBytes];

  __device__ uint4& chunk(int head, int number) {
    return reinterpret_cast<uint4&>(bytes[shared_tile::byte_offset(head, 16 * number)]);
  }
};

// A tile's bytes. Eight entries in a row, or eight that are two apart, meet in no bank. Padding
// would do that too, but the L1 fetches a sector twice unless it lands on 32 aligned bytes.
struct EntryRows {
  alignas(128) uint8_t bytes[kTileEntries * attention::kValueBytes];

  // Of one of the first four chunks. The others follow 64 bytes apart.
  static __device__ int offset(int entry, int chunk) {
    const int row = entry ^ (entry >> 3 & 1);
    return row * attention::kValueBytes + (chunk ^ (row >> 1 & 3)) * 16;
  }
};

struct alignas(16) NarrowHeader {
  uint2 scales[kTileEntries];
  uint16_t exist[kGroups];  // a bit for each entry
  bool is_last;             // of its token
};

// Pairs of bfloat16 scales. A lane of the second product needs pair lane % 4 of each octet.
struct alignas(16) TileScales {
  uint32_t pairs[kStrips][4][kTileEntries / kOctet];
  bool has_large[kWorkers];
};

template <int kHeads>
struct NarrowMemory {
  EntryRows rows[kNarrowStages];
  HeadRows<kHeads> query[kStrips];
  HeadRows<kHeads> weights;
  alignas(16) float scores[2][kHeads][kTileEntries + 4];  // of each half of the strips
  alignas(8) float query_factors[kStrips][kHeads];        // from a product to its share of a score
  alignas(8) float decays[kHeads];
  float2 angles[kWorkers][attention::kRotaryPairs];
  NarrowHeader headers[kNarrowStages];
  TileScales scales[kNarrowStages];
  Ending<kHeads> ending;
  Ring<kNarrowStages> ring;
};

}  // namespace blockscale::gpu::sm90
