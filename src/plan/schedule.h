// Which block computes what. A cluster of `split` blocks shares an output tile, each block taking
// a run of K; cluster c takes tiles c, c + clusters, and so on. Under a split, it takes only one.
#pragma once

#include "core/gemm/tiling.h"

namespace blockscale::plan {

struct StageRange {
  int begin;
  int end;
};

struct Schedule {
  Tiling tiling;     // whose tile_tokens may be less than the kernel multiplies
  int first_column;  // of the part of K that this launch sums
  int stages;        // that cover the part
  int split;
  int clusters;

  BS_INLINE constexpr StageRange stage_range(int rank) const {
    if (split == 1) return {0, stages};
    return {stages * rank / split, stages * (rank + 1) / split};
  }
};

// How the blocks that share a tile add up their sums. Each warp's piece of the tile has an owner;
// the same warp of every other block sends its sums to a slot in the owner's inbox.
struct Exchange {
  int warps;
  int split;
  int reciprocal = ceil_div(1024, split);  // a division would take a GPU 100 ns

  BS_INLINE constexpr int over_split(int small) const { return small * reciprocal >> 10; }
  BS_INLINE constexpr int owner(int warp) const { return warp - over_split(warp) * split; }
  BS_INLINE constexpr int first_slot(int warp) const { return over_split(warp) * (split - 1); }

  BS_INLINE constexpr int slot(int warp, int sender) const {
    return first_slot(warp) + (sender < owner(warp) ? sender : sender - 1);
  }

  // Rank 0 has the most.
  BS_INLINE constexpr int slots_of(int rank) const {
    return over_split(warps + split - 1 - rank) * (split - 1);
  }
};

}  // namespace blockscale::plan
