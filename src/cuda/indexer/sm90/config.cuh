// The logits kernel's variants, arguments and shared memory.
#pragma once

#include "core/shared_tile.h"
#include "cuda/indexer/sm90/key_decoders.cuh"
#include "cuda/sm90/ring.cuh"
#include "plan/logits_plan.h"

namespace blockscale::gpu::sm90 {

// What an entry's tiles hold: two rows each, at most one each, or one row in the only tile.
enum class Rows : uint8_t { kPaired, kApart, kSingle };

template <indexer::Operand kType, indexer::KeyFormat kFormat, Rows kRows>
struct LogitsConfig {
  static constexpr indexer::Operand kOperand = kType;
  static constexpr bool kIsPaired = kRows == Rows::kPaired;
  static constexpr int kMostTiles = kRows == Rows::kSingle ? 1 : plan::kMostHeadTiles;
  using Key = Quarter<kType, kFormat>;
  static constexpr int kKeyBytes = indexer::code_bytes(kFormat);
  static constexpr int kSteps = Key::kRegisters / 2;  // of wgmma, for one tile
  static constexpr int kBoxes = kSteps / 4;
  static constexpr int kTileBytes = plan::kTileHeads * shared_tile::kRowBytes;  // in one box

  // Warpgroups that score, each with a ring of pages and a loader warp. Four leave registers for
  // only one product at a time, which for several tiles pays just with MXFP4's long decoding.
  static constexpr int kWarpgroups = Key::kIsFp8 && kMostTiles > 1 ? 3 : 4;
  // Where memory bounds the kernel, deeper rings make some SMs end much later than others.
  static constexpr int kDepth = kMostTiles == 1 ? 2 : kWarpgroups;
  static constexpr int kTiles = kWarpgroups == 3 ? 2 : 1;                 // that one wgmma takes
  static constexpr int kPages = kWarpgroups == 3 && kBoxes == 1 ? 2 : 1;  // that registers hold
  static constexpr int kScorers = kWarpgroups * 128;

  static constexpr int kThreads = kScorers + 128;
  static constexpr int kRegisters = 512 / (kWarpgroups + 1) / 8 * 8;
  static constexpr int kScorerRegisters = kWarpgroups == 3 ? 152 : Key::kIsFp8 ? 112 : 104;
  static constexpr int kLoaderRegisters =
      (kWarpgroups + 1) * kRegisters - kWarpgroups * kScorerRegisters;
};

struct LogitsParams {
  CUtensorMap codes;
  indexer::LogitsProblem problem;
  plan::LogitsPlan plan;
  int thread_entries;  // whose work each thread adds up
  float share;         // one block's, rounded up
  int sequences;
  Eviction eviction;
};

// All but `thread_entries`, which depends on the kernel.
LogitsParams make_params(const indexer::LogitsProblem& problem, int blocks);

// Position p of the row goes to out[p], if it is one of the `count` from `start` on. There is one
// for each tile, or half of one. A negative start says that the row has further tiles.
struct alignas(16) LogitsRow {
  float* out;
  int start;
  uint32_t count;
};

template <class C>
struct alignas(shared_tile::kAlignment) LogitsStorage {
  uint8_t queries[C::kBoxes][C::kMostTiles * C::kTileBytes];
  uint8_t codes[C::kWarpgroups][C::kDepth][indexer::kPageKeys * C::kKeyBytes];
  struct {
    uint32_t scales[indexer::kPageKeys];
    alignas(8) int exists[2];  // for each half; else it is outside the cache
  } notes[C::kWarpgroups][C::kDepth];
  // A thread needs those of heads 8 j + 2 quarter and the next, which lie together for two j.
  float4 weights[4 * plan::kMostHeadTiles][4];
  LogitsRow rows[2 * plan::kMostHeadTiles];
  Ring<C::kDepth> rings[C::kWarpgroups];
  // These go ahead of all but the first pages of each ring. Behind full rings they would wait
  // for 5 us.
  Ring<1> first_queries;
  uint32_t warp_costs[32];
  uint32_t warp_blocks[32];
  plan::Share share;
};

}  // namespace blockscale::gpu::sm90
