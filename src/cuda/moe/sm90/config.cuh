// The expert kernel's compile-time configuration and shared memory.
#pragma once

#include <type_traits>

#include "cuda/moe/sm90/params.h"
#include "cuda/sm90/consumer.cuh"
#include "cuda/sm90/ring.cuh"

namespace blockscale::gpu::sm90 {

inline constexpr int kExpertQueueSlots = 4;
inline constexpr int kMostStages = plan::kMostExpertBlocks / 2;
inline constexpr int kPickers = 2 * kWarpThreads;

template <plan::Pairing kPairing, bool kBlockScales, plan::Breadth kBreadth, bool kPicks = false>
struct ExpertConfig {
  static constexpr plan::ExpertKernel kernel() { return {kPairing, kBlockScales, kBreadth}; }

  static constexpr bool kIsFp8 = plan::has_fp8_input(kPairing);
  static constexpr bool kHasFp8Weights = kernel().has_fp8_weights();
  using Unit = plan::UnitOf<kPairing>;  // unless they are FP8
  static constexpr bool kMayBeExtreme = !kHasFp8Weights && Unit::Traits::kMayBeExtreme;
  static constexpr bool kHasBlockScales = kBlockScales;
  static constexpr bool kHasTokenSlabs = false;
  static constexpr bool kIsNarrow = kernel().is_narrow();
  static constexpr bool kPicksRows = kPicks;

  static constexpr int kWarpgroups = kernel().warpgroups();
  static constexpr int kWarps = kWarpgroups * 4;
  static constexpr int kWidthCount = kernel().widths();
  static constexpr int kMostRows = kernel().most_rows();
  static constexpr int kRowStep = kernel().row_step();
  static constexpr int kBlockRowBytes = kernel().block_row_bytes();
  static constexpr int kRingBytes = kernel().ring_bytes();
  static constexpr int kBlockBoxes = kBlockRowBytes / shared_tile::kRowBytes;

  // Broad tiles take registers from the loaders, which therefore have to be a whole warpgroup.
  static constexpr int kThreads = (kWarps + (!kIsNarrow       ? 4
                                             : kHasFp8Weights ? 3
                                                              : 2)) *
                                  kWarpThreads;
  // Narrow blocks leave room on their SM for the small kernels before and after them.
  static constexpr int kRegisters = kIsNarrow ? 80 : 168;
  static constexpr int kConsumerRegisters = kIsNarrow ? kRegisters : 232;
  static constexpr int kLoaderRegisters = 40;

  // A warpgroup's.
  using StageWeights =
      std::conditional_t<kHasFp8Weights, uint8_t[slab::kRows * plan::kExpertBlockK],
                         Unit[1][plan::kExpertBlockUnits]>;
  using Sums = float[kMostRows / 2];

  // Broad results leave through shared memory, this many rows at a time.
  static constexpr int kStagedRows = 32;
};

// What PackedLoop needs to know of the main loop for one of the widths.
template <class C, int kIndex>
struct ExpertLoopConfig : C {
  static constexpr int kWidth = (kIndex + 1) * C::kRowStep;
  static constexpr int kSlabs = 1;
  static constexpr int kUnitSteps = C::kIsFp8 ? 1 : 2;
  static constexpr int kSpareRegisters =
      C::kConsumerRegisters - (C::kIsFp8 ? kWidth : kWidth / 2) - 44;
  static constexpr int kBatchUnits = kSpareRegisters >= 16 * kUnitSteps ? 2 : 1;
  static constexpr int kBatchSteps = kBatchUnits * kUnitSteps;
  static constexpr int kStageBatches = plan::kExpertBlockUnits / kBatchUnits;

  using Sums = float[1][kWidth / 2];
  using Box = uint8_t[shared_tile::kAlignment];  // the boxes of each 8 rows lie together
};

// A piece of work. There is none if the tile has no rows.
struct alignas(16) ExpertWork {
  RowTile tile;
  int first_slab;
};

// It is announced with all that its epilogue needs, so that nothing there waits for global memory.
template <class C>
struct alignas(16) ExpertSlot {
  ExpertWork work;
  uint16_t* out;  // the tile's first row
  slab::Footer footer;
  float factors[C::kWarpgroups * slab::kRows];
  float row_scales[C::kMostRows];
  float2 weight_scales[C::kWarpgroups][C::kHasFp8Weights ? plan::kMostFp8ExpertBlocks : 1];
};

template <class C>
struct alignas(shared_tile::kAlignment) ExpertStorage {
  uint8_t ring[C::kRingBytes];
  uint8_t staging[C::kWarpgroups][2][C::kIsNarrow ? 16 : C::kStagedRows * shared_tile::kRowBytes];
  ExpertSlot<C> slots[kExpertQueueSlots];
  plan::ExpertSchedule schedule;  // written before the first announcement
  Ring<kMostStages> stage_ring;
  Ring<kExpertQueueSlots> queue;
  uint64_t picked[kMostStages];  // whether the pickers' copies have landed
};

using StagePosition = RingPosition<kMostStages>;

}  // namespace blockscale::gpu::sm90
