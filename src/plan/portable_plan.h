// The tiles of the portable kernel for packed FP4 weights, and the choice among them.
#pragma once

#include <array>

#include "core/gemm/slab_layout.h"
#include "core/gemm/tiling.h"

namespace blockscale::plan {

// A block's warps divide the rows, the tokens, and each stage's columns.
struct PortableTile {
  int tokens;
  int rows;
  int warp_tokens;
  int warp_rows;
  int parts;          // of a stage's columns
  int part_units;     // of 32 columns
  int blocks_per_sm;  // that the registers allow
  // Nanoseconds for a column on an H100: of an SM's first block, and of each further one.
  float column_ns;
  float further_column_ns;

  constexpr int warps() const { return rows / warp_rows * (tokens / warp_tokens) * parts; }
};

inline constexpr std::array kPortableTiles = {
    PortableTile{16, 64, 16, 64, 8, 1, 2, 1.6F, 1.1F},
    PortableTile{16, 64, 16, 16, 1, 4, 4, 2.1F, 1.15F},
    PortableTile{32, 64, 32, 32, 4, 1, 2, 2.2F, 1.7F},
    PortableTile{64, 64, 64, 32, 4, 1, 1, 3, 2.8F},
    PortableTile{64, 128, 64, 32, 1, 2, 3, 6, 4.7F},
    PortableTile{128, 128, 128, 32, 1, 2, 2, 10.5F, 8.8F},
};

constexpr Tiling portable_tiling(const PortableTile& tile, int tokens, int64_t rows) {
  return {tile.rows, tile.tokens, static_cast<int>(ceil_div(rows, tile.rows)),
          ceil_div(tokens, tile.tokens)};
}

struct PortableShape {
  Groups groups;
  int64_t rows;
  int64_t columns;
  int sms;
  bool batch_invariant;
};

// A token's sums are the same in every tile that leaves K in one part.
inline int choose_portable_tile(const PortableShape& shape) {
  constexpr int kTileColumns = 100;  // what starting and ending cost, as further columns
  constexpr int kPartColumns = 140;
  const Groups& groups = shape.groups;
  const int tokens = groups.kind == Grouping::kIndexed ? smaller(groups.tokens, kIndexedRun)
                                                       : larger(groups.expected_tokens, 1);
  const int64_t segments =
      groups.is_stacked() ? groups.count : smaller(groups.segments(), groups.tokens);
  int best = -1;
  double least = 0;
  for (int index = 0; index < std::ssize(kPortableTiles); ++index) {
    const PortableTile& tile = kPortableTiles.at(index);
    const Tiling tiling = portable_tiling(tile, tokens, shape.rows);
    const int64_t rounds = ceil_div(segments * tiling.row_tiles * tiling.token_tiles, shape.sms);
    const double cost =
        (tile.column_ns + static_cast<double>(rounds - 1) * tile.further_column_ns) *
        static_cast<double>(shape.columns + kTileColumns + int64_t{kPartColumns} * tile.parts);
    if ((tile.parts == 1 || !shape.batch_invariant) && (best < 0 || cost < least))
      best = index, least = cost;
  }
  return best;
}

}  // namespace blockscale::plan
