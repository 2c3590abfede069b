// Tiles in shared memory with rows of 128 bytes, under the swizzle that TMA and wgmma share.
#pragma once

#include "core/base.h"

namespace blockscale::shared_tile {

inline constexpr int kRowBytes = 128;
inline constexpr int kColumns = kRowBytes / 2;  // of 16-bit values
inline constexpr int kAlignment = 8 * kRowBytes;

// The 16-byte chunks of a row are permuted by its number modulo 8.
BS_INLINE constexpr int byte_offset(int row, int byte) {
  return row * kRowBytes + (byte ^ row % 8 * 16);
}

// wgmma's descriptor of the tile that lies 16 n bytes beyond an address. Adding to it adds to n.
// Its octets of 8 rows may take turns with those of `tiles - 1` others.
BS_INLINE constexpr uint64_t descriptor(uint32_t shared_address, uint32_t n, int tiles = 1) {
  const uint64_t stride = static_cast<uint64_t>(tiles * kAlignment / 16) << 32;
  constexpr uint64_t kMode128 = uint64_t{1} << 62;
  return (((shared_address & 0x3FFFF) / 16 | 1U << 16) + n) | stride | kMode128;
}

}  // namespace blockscale::shared_tile
