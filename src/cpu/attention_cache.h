// Quantizes values into the attention's caches.
#pragma once

#include <span>

#include "core/attention/cache.h"

namespace blockscale::cpu {

// Writes the codes of one block.
InputScale encode_block(std::span<const float> values, uint8_t* codes);

// The cache has that slot.
void store_entry(const attention::MutableCacheView& cache, int64_t slot,
                 std::span<const float, attention::kEntrySize> values);

}  // namespace blockscale::cpu
