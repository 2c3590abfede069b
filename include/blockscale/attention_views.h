// What DeepSeek-V4's attention and its cache writers have in common. All arrays are in the device's
// memory.
#pragma once

#include <cstdint>

#include "blockscale/route.h"
#include "blockscale/views.h"

namespace blockscale::attention {

// An entry is both key and value. Its last 64 values are rotated, and the others quantized.
inline constexpr int kEntrySize = 512;
inline constexpr int kRotarySize = 64;
inline constexpr int kEntryBytes = 584;
inline constexpr int kMinPageSize = 2;
inline constexpr int kMaxPageSize = 256;

// The engines' layout: a page has 576 bytes of values for each entry, then 8 of scales for each.
// Entry i of page p is in slot p * page_size + i.
template <Access kAccess>
struct BasicCacheView {
  Pointer<kAccess, std::uint8_t> bytes = nullptr;
  std::int64_t pages = 0;
  int page_size = 64;            // a power of two
  std::int64_t page_stride = 0;  // in bytes
};
using CacheView = BasicCacheView<Access::kRead>;
using MutableCacheView = BasicCacheView<Access::kWrite>;

constexpr CacheView read_only(const MutableCacheView& view) {
  return {view.bytes, view.pages, view.page_size, view.page_stride};
}

// A row of pages for each request. Only the pages that a token's position needs are read.
struct PageTable {
  const std::int32_t* pages = nullptr;
  std::int64_t requests = 0;
  std::int64_t width = 0;
  std::int64_t stride = 0;  // in entries
};

// Where each token of a ragged batch stands.
struct Tokens {
  IdView positions;                        // [T, 1]
  const std::int32_t* requests = nullptr;  // [T]; without it, token t belongs to request t
  IdView window_slots = {};                // [T, 1]; if given, a negative one marks padding
};

}  // namespace blockscale::attention
