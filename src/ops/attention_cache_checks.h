// The check of an attention cache's view.
#pragma once

#include <bit>

#include "core/attention/cache_layout.h"
#include "ops/checks.h"

namespace blockscale::attention {

inline void check_pages(const Checks& checks, const char* name, int64_t pages, int size) {
  checks.require(size >= kMinPageSize && size <= kMaxPageSize &&
                     std::has_single_bit(static_cast<unsigned>(size)),
                 name, " must have a page size that is a power of two from ", kMinPageSize, " to ",
                 kMaxPageSize, ", got ", size);
  checks.require(pages >= 0 && pages <= kMaxDimension / size, name, " must have from 0 to ",
                 kMaxDimension / size, " pages, got ", pages);
}

inline void check_cache(const Checks& checks, const char* name, const CacheView& cache) {
  const int size = cache.page_size;
  check_pages(checks, name, cache.pages, size);
  checks.memory(name, cache.bytes, cache.pages, 1);
  checks.require(cache.pages <= 1 || cache.page_stride >= size * kEntryBytes, name,
                 " must have a page stride of at least ", size * kEntryBytes, ", got ",
                 cache.page_stride);
}

}  // namespace blockscale::attention
