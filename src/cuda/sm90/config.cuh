// The Hopper GEMM's compile-time configuration and shared memory.
#pragma once

#include "core/shared_tile.h"
#include "core/slab_layout.h"
#include "cuda/sm90/kernels.h"
#include "plan/tiles.h"

namespace blockscale::gpu::sm90 {

inline constexpr int kWarpThreads = 32;
inline constexpr int kGroupThreads = 128;

template <Format kWeightFormat, int kTileIndex>
struct Config {
  static constexpr Format kFormat = kWeightFormat;
  static constexpr int kTokens = plan::kTiles[kTileIndex].tokens;
  static constexpr int kGroups = plan::kTiles[kTileIndex].groups;
  static constexpr int kSlabs = plan::kTiles[kTileIndex].slabs;
  static constexpr int kRows = plan::kTiles[kTileIndex].rows();
  static constexpr int kStageK = plan::kTiles[kTileIndex].stage_k;
  static constexpr int kBlocksPerSm = plan::kTiles[kTileIndex].blocks_per_sm;
  static constexpr int kStageUnits = kStageK / slab::kUnitK;
  static constexpr int kStageBoxes = kStageK / shared_tile::kColumns;

  // Large tiles take registers from the producer, which therefore has to be a whole warpgroup.
  static constexpr bool kMovesRegisters = kGroups > 2 || (kGroups == 2 && kTokens * kSlabs >= 128);
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : 160;
  static constexpr int kWarps = plan::kTiles[kTileIndex].warps();
  static constexpr int kConsumerThreads = kWarps * kWarpThreads;
  static constexpr int kThreads =
      kConsumerThreads + (kMovesRegisters ? kGroupThreads : kWarpThreads);
  // Each quarter of an SM has 512 registers a lane. Under launch bounds, ptxas may aim lower than
  // this and serialize wgmma.
  static constexpr int kRegisters =
      smaller(512 / ceil_div(kThreads / kWarpThreads * kBlocksPerSm, 4) / 8 * 8, 255);

  // A batch is the units of a slab that are decoded and multiplied together. Two are in flight,
  // at 8 registers a unit, beside the sums and some 48 registers for everything else.
  static constexpr int kSpareRegisters =
      (kMovesRegisters ? kConsumerRegisters : kRegisters) - kSlabs * kTokens / 2 - 48;
  static constexpr int kBatchUnits = kStageK >= 128 && kSpareRegisters >= 32 * kSlabs ? 2 : 1;
  static constexpr int kStageBatches = kStageUnits / kBatchUnits;
  static_assert(kStageBatches % 2 == 0);

  using Unit = slab::Unit<kFormat>;
  using Sums = float[kSlabs][kTokens / 2];
  using Box = uint8_t[kTokens * shared_tile::kRowBytes];  // 64 columns of x, or of the output
  using StageX = Box[kStageBoxes];
  using StageWeights = Unit[kGroups * kSlabs][kStageUnits];
  static constexpr uint32_t kStageBytes = sizeof(StageX) + sizeof(StageWeights);

  static constexpr bool kCanStage = plan::kTiles[kTileIndex].can_stage();
  static constexpr int kWarpSumBytes = plan::kTiles[kTileIndex].warp_sum_bytes();

  // Tiles too small to stage still keep room there, as an inbox for a split K.
  using Staging = Box[kGroups][kCanStage ? kSlabs : 4];

  // An SM has 228 KiB, of which CUDA takes one a block. One more is left for the barriers.
  static constexpr int kSharedBudget = (228 / kBlocksPerSm - 2) * 1024;
  static constexpr int kStages = (kSharedBudget - sizeof(Staging)) / kStageBytes;
  static_assert(kStages >= 3);
  static_assert(sizeof(Staging) + kStages * kStageBytes >= plan::kTiles[kTileIndex].inbox_bytes());
};

// Under a split K, everything before the barriers may serve as the inbox.
template <class C>
struct alignas(shared_tile::kAlignment) SharedStorage {
  typename C::Staging staging;
  typename C::StageX x[C::kStages];
  typename C::StageWeights weights[C::kStages];
  uint64_t full[C::kStages];
  uint64_t empty[C::kStages];
  uint64_t received;
};

}  // namespace blockscale::gpu::sm90
