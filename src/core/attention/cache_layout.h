// Where an entry's bytes lie in the attention's cache.
#pragma once

#include "blockscale/attention_views.h"
#include "core/numbers.h"

namespace blockscale::attention {

inline constexpr int kCodes = kEntrySize - kRotarySize;  // E4M3, then the rotary bfloat16 values
inline constexpr int kCodesPerScale = 64;
inline constexpr int kScales = kCodes / kCodesPerScale;  // E8M0
inline constexpr int kValueBytes = kCodes + 2 * kRotarySize;
inline constexpr int kScaleBytes = kEntryBytes - kValueBytes;  // one is spare

BS_INLINE int page_shift(int page_size) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(page_size);
#else
  return __builtin_ctz(static_cast<unsigned>(page_size));
#endif
}

template <Access kAccess>
BS_INLINE bool has_slot(const BasicCacheView<kAccess>& cache, int64_t slot) {
  return slot >= 0 && slot < cache.pages * cache.page_size;
}

template <Access kAccess>
BS_INLINE auto* page_of(const BasicCacheView<kAccess>& cache, int64_t slot) {
  return cache.bytes + (slot >> page_shift(cache.page_size)) * cache.page_stride;
}

template <Access kAccess>
BS_INLINE auto* values_of(const BasicCacheView<kAccess>& cache, int64_t slot) {
  return page_of(cache, slot) + (slot & (cache.page_size - 1)) * kValueBytes;
}

template <Access kAccess>
BS_INLINE auto* scales_of(const BasicCacheView<kAccess>& cache, int64_t slot) {
  return page_of(cache, slot) + cache.page_size * kValueBytes +
         (slot & (cache.page_size - 1)) * kScaleBytes;
}

// The bfloat16 bits of one value, at any alignment.
BS_INLINE uint16_t entry_bits(const uint8_t* values, const uint8_t* scales, int column) {
  if (column < kCodes) {
    return float_to_bf16(e4m3_to_float(values[column]) *
                         e8m0_to_float(scales[column / kCodesPerScale]));
  }
  const uint8_t* pair = values + (2 * column - kCodes);
  return static_cast<uint16_t>(pair[0] | pair[1] << 8);
}

}  // namespace blockscale::attention
