// A key or a query head, as four neighbouring threads load it.
//
// A dot product does not care for the order of its terms. So each thread widens one block of 32
// values, and its registers are wgmma's A operand as they come. Queries take the same way into
// shared memory, which gives them the same order.
#pragma once

#include "core/base.h"

namespace blockscale::indexer {

// What the tensor cores multiply. FP8 meets FP8 as one of the first two.
enum class Operand : uint8_t { kE4m3, kFp16, kBf16 };

// Codes i and i + 4 of a word, as a pair of bfloat16 that are 2^126 too small.
BS_INLINE constexpr uint32_t spread_e2m1(uint32_t word, int i) {
  const uint32_t apart = (i < 2 ? word : word >> 8) & (i % 2 == 0 ? 0x000F000F : 0x00F000F0);
  return apart * (i % 2 == 0 ? 0x1040 : 0x104) & 0x81C081C0;
}

}  // namespace blockscale::indexer
