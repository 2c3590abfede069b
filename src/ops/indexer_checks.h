// Checks of the indexer's views. Each returns what it may touch, for the overlap checks.
#pragma once

#include <vector>

#include "core/indexer/problems.h"
#include "ops/checks.h"

namespace blockscale::indexer {

// The arguments that a call reads.
class Inputs {
 public:
  explicit Inputs(const Checks& checks) : checks_(checks) {}

  void add(const char* name, const Extent& extent) { parts_.push_back({name, extent}); }

  void add_numbers(const char* name, const std::int32_t* numbers, int64_t count) {
    checks_.memory(name, numbers, count, sizeof(std::int32_t));
    add(name, extent(numbers, count, sizeof(std::int32_t)));
  }

  // Later outputs must be apart from this one too.
  void add_output(const char* name, const Extent& written) {
    for (const Part& part : parts_)
      checks_.require(!written.overlaps(part.extent), name, " must not overlap ", part.name);
    add(name, written);
  }

 private:
  struct Part {
    const char* name;
    Extent extent;
  };

  const Checks& checks_;
  std::vector<Part> parts_;
};

inline void check_count(const Checks& checks, const char* name, int64_t count, int64_t most) {
  checks.require(count >= 0 && count <= most, name, " must be from 0 to ", most, ", got ", count);
}

inline void check_output_rows(const Checks& checks, const char* name, const std::int32_t* numbers,
                              Shape shape, int64_t stride, Inputs& inputs) {
  checks.memory(name, numbers, shape.rows * shape.columns, sizeof(std::int32_t));
  checks.require(shape.rows <= 1 || stride >= shape.columns, name,
                 " must not have overlapping rows, got a stride of ", stride, " for ",
                 shape.columns, " columns");
  inputs.add_output(
      name, grid_extent(numbers, sizeof(std::int32_t), {{shape.rows, stride}, {shape.columns, 1}}));
}

inline void check_page_keys(const Checks& checks, int keys) {
  checks.require(keys == kPageKeys || keys == kShortPageKeys, "a page must hold ", kShortPageKeys,
                 " or ", kPageKeys, " keys, got ", keys);
}

inline Extent check_cache(const Checks& checks, const CacheView& cache) {
  check_page_keys(checks, cache.page_keys);
  check_count(checks, "the cache's pages", cache.pages, most_pages(cache.page_keys));
  checks.memory("cache", cache.bytes, cache.pages, kScaleBytes);
  const int bytes = page_bytes(cache.format, cache.page_keys);
  checks.require(
      cache.pages <= 1 || (cache.page_stride >= bytes && cache.page_stride % kScaleBytes == 0),
      "cache must have a page stride of at least ", bytes, " that is a multiple of 4, got ",
      cache.page_stride);
  return grid_extent(cache.bytes, 1, {{cache.pages, cache.page_stride}, {bytes, 1}});
}

struct KeyExtents {
  Extent codes;
  Extent scales;
};

inline KeyExtents check_keys(const Checks& checks, const char* name, const KeysView& keys) {
  check_count(checks, "the number of keys", keys.count, kMaxDimension);
  checks.memory(name, keys.codes, keys.count, 1);
  checks.memory("each key's scale", keys.scales, keys.count, kScaleBytes);
  checks.require(
      keys.code_stride >= 0 && keys.scale_stride >= 0 && keys.scale_stride % kScaleBytes == 0, name,
      " must have no negative stride, and scales a multiple of 4 bytes apart, got ",
      keys.code_stride, " and ", keys.scale_stride);
  return {
      grid_extent(keys.codes, 1, {{keys.count, keys.code_stride}, {code_bytes(keys.format), 1}}),
      grid_extent(keys.scales, 1, {{keys.count, keys.scale_stride}, {kScaleBytes, 1}})};
}

}  // namespace blockscale::indexer
