// The tile shapes for which the Hopper kernel is compiled.
#pragma once

#include <array>

#include "core/slab_layout.h"

namespace blockscale::plan {

struct Tile {
  int tokens;         // wgmma's N
  int groups;         // consumer warpgroups
  int slabs;          // for each of them
  int stage_k;        // columns in one stage of the ring
  int blocks_per_sm;  // 2 lets the next kernel start while this one ends

  constexpr int rows() const { return groups * slabs * slab::kRows; }
};

inline constexpr std::array kTiles = {
    Tile{8, 2, 1, 256, 2},
    Tile{16, 1, 1, 256, 2},
    Tile{16, 2, 1, 128, 2},
    Tile{8, 2, 1, 128, 2},
    Tile{16, 4, 1, 128, 1},
    Tile{16, 2, 1, 128, 1},
    Tile{32, 1, 1, 128, 2},
    Tile{32, 2, 1, 128, 2},
    Tile{32, 4, 1, 128, 1},
    Tile{48, 2, 1, 128, 2},
    Tile{64, 1, 1, 128, 2},
    Tile{64, 2, 1, 128, 2},
    Tile{64, 2, 1, 128, 1},
    Tile{64, 4, 1, 128, 1},
    Tile{64, 2, 2, 128, 1},
    Tile{80, 2, 2, 64, 1},
    Tile{96, 2, 1, 128, 1},
    Tile{96, 2, 2, 64, 1},
    Tile{128, 2, 1, 128, 1},
    Tile{128, 3, 1, 64, 1},
    Tile{128, 2, 2, 64, 1},
    Tile{144, 2, 2, 64, 1},
    Tile{160, 2, 1, 64, 1},
    Tile{160, 3, 1, 64, 1},
    Tile{192, 2, 1, 64, 1},
    Tile{224, 2, 1, 64, 1},
    Tile{256, 2, 1, 64, 1},
};

// The largest cluster that every Hopper GPU supports.
inline constexpr int kMaxSplit = 8;

}  // namespace blockscale::plan
