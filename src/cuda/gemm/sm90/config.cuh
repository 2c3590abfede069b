// The Hopper GEMM's compile-time configuration and shared memory.
#pragma once

#include <type_traits>

#include "core/gemm/slab_layout.h"
#include "core/shared_tile.h"
#include "cuda/gemm/sm90/params.h"
#include "cuda/ptx/sm90.cuh"
#include "cuda/sm90/consumer.cuh"
#include "cuda/sm90/ring.cuh"
#include "plan/tiles.h"

namespace blockscale::gpu::sm90 {

inline constexpr int kQueueSlots = 4;
inline constexpr int kScaleSlots = 2;

template <plan::Pairing kPairing, int kTileIndex>
struct Config {
  static constexpr plan::Tile tile() { return plan::tiles(kPairing)[kTileIndex]; }

  static constexpr bool kIsFp8 = plan::has_fp8_input(kPairing);
  static constexpr bool kIsPacked = plan::is_packed(kPairing);
  static constexpr bool kHasRowScales = plan::has_row_scales(kPairing);
  static constexpr bool kIsFine = kPairing == plan::Pairing::kFineFp8Fp8;
  static constexpr bool kWidens = kPairing == plan::Pairing::kFp8Bf16;
  // Whether the scale warps multiply the tokens' scales by the weight's.
  static constexpr bool kJoinsScales = kPairing == plan::Pairing::kFp8Fp8;
  using Unit = plan::UnitOf<kPairing>;  // if packed
  static constexpr bool kMayBeExtreme = kIsPacked && Unit::Traits::kMayBeExtreme;

  static constexpr bool kHasTokenSlabs = tile().form == plan::Form::kTokenSlabs;
  static constexpr int kTokens = tile().tokens;
  static constexpr int kRows = tile().rows();
  static constexpr int kWidth = tile().width();
  static constexpr int kWarpgroups = tile().warpgroups;
  static constexpr int kSlabs = tile().slabs;
  static constexpr int kStageParts = plan::stage_parts(kPairing, tile());
  static constexpr int kStageK = tile().stage_k / kStageParts;
  static constexpr int kBlocksPerSm = tile().blocks_per_sm;
  static constexpr int kBoxColumns = shared_tile::kRowBytes / (kIsFp8 ? 1 : 2);
  static constexpr int kStageBoxes = kStageK / kBoxColumns;
  static constexpr int kWeightRowBytes = shared_tile::kRowBytes / kStageParts;  // in a box
  static constexpr int kWeightBoxes = kWidens ? kStageK / kWeightRowBytes : kStageBoxes;
  static constexpr int kStageUnits = kStageK / slab::kUnitK;
  static constexpr int kRowBlocks = kJoinsScales ? ceil_div(kRows, 128) : 1;  // of weight scales

  // After the consumers come the loader's warp, the scale warps and the store warp. Large tiles
  // take registers from those, which therefore have to be a whole warpgroup.
  static constexpr int kLeastLargeWidth = kIsFine || kWidens ? 64 : kIsFp8 ? 112 : 128;
  static constexpr bool kMovesRegisters = kWarpgroups > 2 ||
                                          (kWarpgroups == 2 && kWidth * kSlabs >= kLeastLargeWidth);
  static constexpr bool kIsCramped = kIsFp8 && kWidth >= 184;
  static constexpr int kProducerRegisters = kHasTokenSlabs     ? 56
                                            : kIsCramped       ? 24
                                            : kWarpgroups == 2 ? 40
                                                               : 32;
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kWarpgroups / 8 * 8;
  static constexpr int kWarps = tile().warps();
  static constexpr int kStoreWarps = kHasTokenSlabs ? 1 : 0;
  static constexpr int kScaleWarps = !kIsFp8 ? 0 : kBlocksPerSm == 1 ? 3 - kStoreWarps : 1;
  static constexpr int kThreads =
      (kWarps + (kMovesRegisters ? 4 : 1 + kScaleWarps + kStoreWarps)) * kWarpThreads;
  // Each quarter of an SM has 512 registers a lane. Under launch bounds, ptxas may aim lower than
  // this and serialize wgmma.
  static constexpr int kRegisters =
      smaller(512 / ceil_div(kThreads / kWarpThreads * kBlocksPerSm, 4) / 8 * 8, 255);
  static_assert(!kMovesRegisters || kWarpgroups * kConsumerRegisters + kProducerRegisters <=
                                        (kWarpgroups + 1) * kRegisters,
                "consumers would wait forever for registers");

  // A batch is the units of a packed slab that are decoded and multiplied together. Two are in
  // flight, at 4 registers a step, beside the sums and some registers for everything else.
  static constexpr int kUnitSteps = kIsFp8 ? 1 : 2;
  static constexpr int kSpareRegisters = (kMovesRegisters ? kConsumerRegisters : kRegisters) -
                                         (kIsFp8 ? kSlabs * kWidth + 34 : kSlabs * kWidth / 2 + 48);
  static constexpr int kBatchUnits =
      kStageK >= 128 && kSpareRegisters >= 16 * kUnitSteps * kSlabs ? 2 : 1;
  static constexpr int kBatchSteps = kBatchUnits * kUnitSteps;
  static constexpr int kStageBatches = kStageUnits / kBatchUnits;
  static_assert(kStageBatches % 2 == 0);

  using Sums = float[kSlabs][kWidth / 2];
  using Box = uint8_t[kTokens * shared_tile::kRowBytes];  // of x, or of the output
  using StageX = Box[kStageBoxes];
  using StageWeights = std::conditional_t<kIsPacked, Unit[kWarpgroups * kSlabs][kStageUnits],
                                          uint8_t[kWeightBoxes][kRows * kWeightRowBytes]>;
  static constexpr uint32_t kStageBytes = sizeof(StageX) + sizeof(StageWeights);

  // Scales travel in chunks of this many blocks of K. Each is the product of a token's scale and
  // the tile's weight scale, under kJoinsScales.
  static constexpr int kChunkBlocks = kTokens <= 16 ? 16 : kTokens * kRowBlocks <= 128 ? 8 : 4;
  struct alignas(16) ScaleChunk {
    float scales[kIsFp8 ? kChunkBlocks : 1][kIsFp8 ? round_up(kTokens, 16) * kRowBlocks + 4 : 4];
    // In a tile's last chunk, under token slabs.
    RowTerms terms[kHasTokenSlabs ? kRows : 2];
    bool terms_matter[3];  // whether each scale warp's terms change a sum
  };

  static constexpr bool kCanStage = tile().can_stage();
  static constexpr int kWarpSumBytes = tile().warp_sum_bytes();

  // Under token slabs, a warp stages boxes of its 16 tokens by 64 rows. Tiles too small to stage
  // still keep room there, as an inbox for a split K.
  static constexpr int kWarpBoxes = kSlabs * kWidth / shared_tile::kColumns;
  using Staging =
      std::conditional_t<kHasTokenSlabs,
                         uint8_t[kWarps][larger(kWarpBoxes, 1)][16 * shared_tile::kRowBytes],
                         Box[kWarpgroups][kCanStage ? kSlabs : 4]>;

  // An SM has 228 KiB, of which CUDA takes one a block. One more is left for the barriers.
  static constexpr int kSharedBudget =
      (228 / kBlocksPerSm - 2) * 1024 - (kIsFp8 ? kScaleSlots * sizeof(ScaleChunk) : 0);
  static constexpr int kStages = (kSharedBudget - sizeof(Staging)) / kStageBytes;
  static_assert(kStages >= 3);
  static_assert(kHasTokenSlabs || sizeof(Staging) + kStages * kStageBytes >= tile().inbox_bytes());
};

// Under a split K, the staging area and the stages may serve as the inbox.
template <class C>
struct alignas(shared_tile::kAlignment) SharedStorage {
  typename C::Staging staging;
  typename C::StageX x[C::kStages];
  typename C::StageWeights weights[C::kStages];
  typename C::ScaleChunk chunks[kScaleSlots];
  Work work[kQueueSlots];
  Ring<C::kStages> stage_ring;
  Ring<kScaleSlots> scale_ring;
  Ring<kQueueSlots> queue;
  Ring<1> store_ring;
  uint64_t received;
};

// wgmma's descriptor of a stage's operand from that row on. Its boxes count as further rows.
template <class Stage, int kStages>
__device__ __forceinline__ uint64_t describe(const Stage (&stages)[kStages], int slot, int row) {
  return shared_tile::descriptor(
      shared_address(stages), slot * int{sizeof(Stage) / 16} + row * (shared_tile::kRowBytes / 16));
}

// Under token slabs: where in the tile a warp's share of a slab starts.
template <class C>
__device__ __forceinline__ int first_token_of(int warp, int slab) {
  return (C::kRowBlocks == 1 ? slab * C::kWarps * 16 : 0) + warp * 16;
}

template <class C>
__device__ __forceinline__ int first_row_of(int slab) {
  return C::kRowBlocks == 1 ? 0 : slab * C::kWidth;
}

}  // namespace blockscale::gpu::sm90
