// The tile shapes for which the Hopper kernel is compiled.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "core/gemm/slab_layout.h"

namespace blockscale::plan {

// The weight's format, then that of x. Those with FP4 weights come first.
enum class Pairing : uint8_t {
  kNvfp4Bf16,
  kMxfp4Bf16,
  kMxfp4Fp8,
  kFp8Fp8,  // in blocks of 128 x 128
  kBf16Bf16,
  kRowFp8Fp8,   // in other blocks of 128 columns
  kFineFp8Fp8,  // with blocks of 32 columns on either side
  kFp8Bf16,     // in any blocks
};
inline constexpr int kPairingCount = static_cast<int>(Pairing::kFp8Bf16) + 1;

constexpr bool is_packed(Pairing pairing) { return pairing < Pairing::kFp8Fp8; }
constexpr bool has_row_scales(Pairing pairing) { return pairing >= Pairing::kRowFp8Fp8; }

// Of a weight, without its scales.
constexpr int weight_bits(Pairing pairing) {
  return is_packed(pairing) ? 4 : pairing == Pairing::kBf16Bf16 ? 16 : 8;
}

constexpr bool has_fp8_input(Pairing pairing) {
  return pairing == Pairing::kMxfp4Fp8 ||
         (weight_bits(pairing) == 8 && pairing != Pairing::kFp8Bf16);
}

// Only of a pairing with FP4 weights.
constexpr Format packed_format(Pairing pairing) {
  switch (pairing) {
    case Pairing::kNvfp4Bf16:
      return Format::kNvfp4;
    case Pairing::kMxfp4Bf16:
    case Pairing::kMxfp4Fp8:
      return Format::kMxfp4;
    case Pairing::kFp8Fp8:
    case Pairing::kBf16Bf16:
    case Pairing::kRowFp8Fp8:
    case Pairing::kFineFp8Fp8:
    case Pairing::kFp8Bf16:
      break;
  }
  return Format{kFormatCount};
}

// None if no Hopper kernel takes the weight.
constexpr std::optional<Pairing> pairing_of(const PackedView& weight) {
  for (int number = 0; number < static_cast<int>(Pairing::kFp8Fp8); ++number) {
    const auto pairing = static_cast<Pairing>(number);
    if (packed_format(pairing) == weight.format &&
        has_fp8_input(pairing) == (weight.input_format == InputFormat::kFp8))
      return pairing;
  }
  return std::nullopt;
}

template <Pairing kPairing>
constexpr auto make_unit() {
  if constexpr (is_packed(kPairing) && !has_fp8_input(kPairing)) {
    return slab::Unit<packed_format(kPairing)>{};
  } else {
    return slab::E4m3Unit{};
  }
}

// What a packed weight consists of under this pairing.
template <Pairing kPairing>
using UnitOf = decltype(make_unit<kPairing>());

// Which side is wgmma's A operand, and so comes in slabs of 64. A warpgroup's second token slab
// has either further tokens or further rows.
enum class Form : uint8_t { kWeightSlabs, kTokenSlabs };

struct Tile {
  int tokens;
  int warpgroups;     // that multiply
  int slabs;          // for each of them
  int stage_k;        // columns in one stage of the ring
  int blocks_per_sm;  // 2 lets the next kernel start while this one ends
  Form form = Form::kWeightSlabs;
  int slab_rows = 0;  // of the weight, that a token slab meets

  bool operator==(const Tile&) const = default;

  constexpr int rows() const { return warpgroups * slabs * slab::kRows * width() / tokens; }
  // wgmma's N
  constexpr int width() const { return form == Form::kTokenSlabs ? slab_rows : tokens; }
  constexpr int warps() const { return warpgroups * 4; }

  // Whether results may pass through shared memory. A few are stored sooner without.
  constexpr bool can_stage() const { return tokens > 16; }
  constexpr bool can_split() const { return form == Form::kWeightSlabs; }

  constexpr int warp_sum_bytes() const { return rows() / warps() * tokens * 4; }

  // The shared memory that is sure to be there for the sums of other blocks.
  constexpr int inbox_bytes() const { return 176 * 1024 / blocks_per_sm; }
};

inline constexpr std::array kBf16Tiles = {
    Tile{8, 1, 1, 256, 2},   Tile{8, 2, 1, 128, 2},   Tile{16, 1, 1, 256, 2},
    Tile{16, 2, 1, 128, 2},  Tile{24, 2, 1, 128, 2},  Tile{32, 1, 1, 128, 2},
    Tile{32, 2, 1, 128, 2},  Tile{48, 1, 1, 128, 2},  Tile{48, 2, 1, 128, 2},
    Tile{64, 1, 1, 128, 2},  Tile{64, 2, 1, 128, 1},  Tile{72, 2, 1, 128, 1},
    Tile{80, 1, 1, 128, 1},  Tile{80, 2, 1, 128, 1},  Tile{88, 1, 1, 128, 1},
    Tile{96, 2, 1, 128, 1},  Tile{96, 3, 1, 128, 1},  Tile{104, 2, 1, 128, 1},
    Tile{112, 1, 1, 128, 1}, Tile{112, 2, 1, 128, 1}, Tile{128, 1, 1, 128, 1},
    Tile{128, 2, 1, 128, 1}, Tile{128, 2, 2, 64, 1},  Tile{128, 3, 1, 64, 1},
    Tile{136, 1, 1, 128, 1}, Tile{136, 2, 1, 128, 1}, Tile{136, 2, 2, 64, 1},
    Tile{144, 2, 1, 128, 1}, Tile{160, 1, 1, 128, 1}, Tile{160, 2, 1, 64, 1},
    Tile{160, 3, 1, 64, 1},  Tile{176, 2, 1, 64, 1},  Tile{192, 2, 1, 64, 1},
    Tile{192, 3, 1, 64, 1},  Tile{208, 2, 1, 64, 1},  Tile{224, 2, 1, 64, 1},
    Tile{256, 2, 1, 64, 1},
};

inline constexpr std::array kMxfp4Fp8Tiles = {
    Tile{8, 1, 1, 128, 2},   Tile{8, 2, 1, 128, 2},   Tile{16, 1, 1, 128, 2},
    Tile{16, 2, 1, 128, 2},  Tile{32, 1, 1, 128, 2},  Tile{32, 2, 1, 128, 2},
    Tile{48, 2, 1, 128, 1},  Tile{64, 1, 1, 128, 2},  Tile{64, 2, 1, 128, 1},
    Tile{96, 2, 1, 128, 1},  Tile{112, 2, 1, 128, 1}, Tile{128, 1, 1, 128, 1},
    Tile{128, 2, 1, 128, 1}, Tile{160, 2, 1, 128, 1}, Tile{176, 2, 1, 128, 1},
    Tile{184, 2, 1, 128, 1}, Tile{192, 2, 1, 128, 1},
};

inline constexpr std::array kFp8Tiles = {
    Tile{8, 1, 1, 256, 2},
    Tile{8, 2, 1, 128, 2},
    Tile{16, 1, 1, 256, 2},
    Tile{16, 2, 1, 128, 2},
    Tile{32, 1, 1, 256, 2},
    Tile{32, 2, 1, 128, 2},
    Tile{48, 1, 1, 128, 2},
    Tile{64, 1, 1, 128, 2},
    Tile{64, 2, 1, 128, 1},
    Tile{80, 2, 1, 128, 1},
    Tile{96, 1, 1, 128, 1},
    Tile{96, 2, 1, 128, 1},
    Tile{128, 1, 1, 128, 1},
    Tile{128, 2, 1, 128, 1},
    Tile{160, 2, 1, 128, 1},
    Tile{64, 1, 1, 128, 1, Form::kTokenSlabs, 128},
    Tile{128, 2, 1, 128, 1, Form::kTokenSlabs, 64},
    Tile{128, 2, 1, 128, 1, Form::kTokenSlabs, 128},
    Tile{128, 2, 1, 128, 1, Form::kTokenSlabs, 192},
    Tile{128, 2, 2, 128, 1, Form::kTokenSlabs, 128},
    Tile{192, 3, 1, 128, 1, Form::kTokenSlabs, 128},
    Tile{256, 2, 2, 128, 1, Form::kTokenSlabs, 128},
};

inline constexpr std::array kPlainTiles = {
    Tile{16, 1, 1, 128, 2}, Tile{32, 1, 1, 128, 2}, Tile{32, 2, 1, 64, 2},  Tile{64, 1, 1, 64, 2},
    Tile{64, 1, 1, 128, 1}, Tile{64, 2, 1, 128, 1}, Tile{96, 2, 1, 64, 1},  Tile{128, 1, 1, 128, 1},
    Tile{128, 2, 1, 64, 1}, Tile{160, 2, 1, 64, 1}, Tile{192, 2, 1, 64, 1}, Tile{208, 2, 1, 64, 1},
    Tile{256, 2, 1, 64, 1},
};

inline constexpr std::array kRowFp8Tiles = {
    Tile{16, 1, 1, 256, 2},  Tile{32, 1, 1, 256, 2}, Tile{64, 1, 1, 128, 2},
    Tile{64, 2, 1, 128, 1},  Tile{96, 2, 1, 128, 1}, Tile{128, 2, 1, 128, 1},
    Tile{160, 2, 1, 128, 1},
};

inline constexpr std::array kFineFp8Tiles = {
    Tile{8, 1, 1, 256, 2},  Tile{16, 1, 1, 256, 2}, Tile{32, 1, 1, 256, 2},  Tile{32, 2, 1, 256, 1},
    Tile{64, 2, 1, 128, 1}, Tile{96, 2, 1, 128, 1}, Tile{112, 2, 1, 128, 1},
};

inline constexpr std::array kWidenedTiles = {
    Tile{16, 1, 1, 256, 2},  Tile{32, 1, 1, 128, 2},  Tile{32, 2, 1, 256, 1},
    Tile{64, 1, 1, 128, 2},  Tile{64, 2, 1, 128, 1},  Tile{96, 2, 1, 128, 1},
    Tile{128, 2, 1, 128, 1}, Tile{160, 2, 1, 128, 1}, Tile{208, 2, 1, 128, 1},
    Tile{256, 2, 1, 128, 1},
};

// Shared memory holds too few stages of the widest of those, so their slots take half a stage. A
// split K still has to part them between blocks of scales.
constexpr int stage_parts(Pairing pairing, const Tile& tile) {
  return pairing == Pairing::kFp8Bf16 && tile.tokens >= 160 ? 2 : 1;
}

// They come last in kFp8Tiles.
inline constexpr int kTokenSlabTiles =
    std::ranges::count(kFp8Tiles, Form::kTokenSlabs, &Tile::form);

constexpr std::span<const Tile> tiles(Pairing pairing) {
  if (pairing == Pairing::kFp8Fp8) return kFp8Tiles;
  if (pairing == Pairing::kMxfp4Fp8) return kMxfp4Fp8Tiles;
  if (pairing == Pairing::kRowFp8Fp8) return kRowFp8Tiles;
  if (pairing == Pairing::kFineFp8Fp8) return kFineFp8Tiles;
  if (pairing == Pairing::kFp8Bf16) return kWidenedTiles;
  return pairing == Pairing::kBf16Bf16 ? std::span<const Tile>(kPlainTiles) : kBf16Tiles;
}

inline constexpr int kLargestStageK = 256;  // a multiple of all those for bfloat16

// The largest cluster that every Hopper GPU supports.
inline constexpr int kMaxSplit = 8;

}  // namespace blockscale::plan
