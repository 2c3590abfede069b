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

// wgmma's descriptor of such a tile, from its shared address over 16. Adding n to it moves the
// start by 16 n bytes.
BS_INLINE constexpr uint64_t descriptor(uint32_t chunk) {
  constexpr uint64_t kStride = uint64_t{kAlignment / 16} << 32;
  constexpr uint64_t kMode128 = uint64_t{1} << 62;
  return (chunk & 0x3FFF) | 1U << 16 | kStride | kMode128;
}

}  // namespace blockscale::shared_tile
