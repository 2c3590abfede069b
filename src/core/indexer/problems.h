// The indexer's validated problems, and where their keys and results lie.
#pragma once

#include <cmath>

#include "blockscale/indexer.h"
#include "core/access.h"
#include "core/quantize/quantizer.h"
#include "core/ranks.h"
#include "core/target.h"

namespace blockscale::indexer {

template <Access kAccess>
struct KeyPlace {
  Pointer<kAccess, uint8_t> codes;  // null if there is no such key
  Pointer<kAccess, uint8_t> scales;
};

// Divides by a page's keys. No position is negative.
class Paging {
 public:
  BS_INLINE constexpr explicit Paging(int keys) : shift_(keys == kPageKeys ? 6 : 5) {}

  BS_INLINE constexpr int keys() const { return 1 << shift_; }
  template <class Integer>
  BS_INLINE constexpr Integer page_of(Integer position) const {
    return position >> shift_;
  }
  BS_INLINE constexpr int key_of(int64_t position) const {
    return static_cast<int>(position) & (keys() - 1);
  }

 private:
  int shift_;
};
static_assert(Paging(kPageKeys).keys() == kPageKeys &&
              Paging(kShortPageKeys).keys() == kShortPageKeys);

// So that slots have 32 bits.
constexpr int64_t most_pages(int page_keys) { return (int64_t{1} << 31) / page_keys; }

template <Access kAccess>
BS_INLINE KeyPlace<kAccess> place_of(const BasicCacheView<kAccess>& cache, int64_t slot) {
  const Paging paging(cache.page_keys);
  if (slot < 0 || paging.page_of(slot) >= cache.pages) return {};
  const auto page = cache.bytes + paging.page_of(slot) * cache.page_stride;
  const int64_t bytes = code_bytes(cache.format);
  const int64_t key = paging.key_of(slot);
  return {page + key * bytes, page + cache.page_keys * bytes + key * kScaleBytes};
}

// One key, as the quantizers' output.
BS_INLINE MutableFp8View fp8_key(const KeyPlace<Access::kWrite>& place) {
  return {1, kKeySize, place.codes, kKeySize, place.scales};
}

BS_INLINE MutableQuantizedView mxfp4_key(const KeyPlace<Access::kWrite>& place) {
  return {Format::kMxfp4, 1, kKeySize, place.codes, kKeySize / 2, place.scales};
}

// FP8's scale is left out. Any other value is exact in bfloat16.
BS_INLINE float key_value(KeyFormat format, const KeyPlace<Access::kRead>& place, int i) {
  if (format == KeyFormat::kFp8) return e4m3_to_float(place.codes[i]);
  return e2m1_to_float(place.codes[i / 2] >> i % 2 * 4) * e8m0_to_float(place.scales[i / 32]);
}

BS_INLINE float key_scale(KeyFormat format, const KeyPlace<Access::kRead>& place) {
  return format == KeyFormat::kFp8 ? *reinterpret_cast<const float*>(place.scales) : 1;
}

BS_INLINE KeyPlace<Access::kRead> head_of(const Queries& q, int64_t row, int64_t head) {
  return {q.codes + row * q.row_stride + head * q.head_stride,
          q.format == KeyFormat::kFp8 ? nullptr
                                      : q.scales + (row * q.weights.columns + head) * kScaleBytes};
}

// NaN passes through.
BS_INLINE float at_least_zero(float value) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
#else
  return value < 0 ? 0 : value;
#endif
}

// Unpaged keys count as pages of 64. Strides count bytes.
struct KeySource {
  KeyFormat format;
  const uint8_t* codes;
  const uint8_t* scales;
  int64_t code_page_stride;
  int64_t scale_page_stride;
  int64_t code_stride;
  int64_t scale_stride;
  int pages;
  BlockTable table;  // without pages, all rows share one sequence, whose pages are in order
  Paging paging = Paging(kPageKeys);

  BS_INLINE const std::int32_t* pages_of(int row) const {
    if (table.pages == nullptr) return nullptr;
    return table.pages + row / static_cast<int>(table.rows_per_sequence) * table.stride;
  }

  BS_INLINE bool has(int page) const { return page >= 0 && page < pages; }

  BS_INLINE KeyPlace<Access::kRead> place(int page, int key) const {
    return {codes + page * code_page_stride + key * code_stride,
            scales + page * scale_page_stride + key * scale_stride};
  }
};

inline KeySource paged_keys(const CacheView& cache, const BlockTable& table) {
  const int64_t stride = cache.pages > 1 ? cache.page_stride : 0;
  const KeyPlace first = place_of(cache, 0);
  return {cache.format, first.codes,
          first.scales, stride,
          stride,       code_bytes(cache.format),
          kScaleBytes,  static_cast<int>(cache.pages),
          table,        Paging(cache.page_keys)};
}

struct Range {
  int start;
  int end;
};

// The positions that each row sees.
struct RowRanges {
  const std::int32_t* starts;  // or null
  const std::int32_t* ends;
  int limit;                    // of all positions
  int longest = kMaxDimension;  // of a row's range

  BS_INLINE Range of(int64_t row) const {
    const int end = ends[row];
    const int start = starts == nullptr ? 0 : smaller(larger(starts[row], 0), limit);
    return {start, start + smaller(smaller(larger(end, start), limit) - start, longest)};
  }

  RowRanges from(int64_t row) const {
    return {starts == nullptr ? nullptr : starts + row, ends + row, limit, longest};
  }
};

// In these two, there is a key.
struct WriteCacheProblem {
  MutableCacheView cache;
  MatrixView keys;
  IdView slots;
  Fp8Rule rule;
};

struct GatherCacheProblem {
  CacheView cache;
  IdView slots;
  MutableKeysView out;
};

// There is a row and a column.
struct LogitsProblem {
  Queries q;
  KeySource keys;
  RowRanges ranges;
  Precision precision;
  float* out = nullptr;
  int64_t out_stride = 0;
  int columns = 0;
  bool from_starts = false;
  bool fill = false;

  BS_INLINE int rows() const { return static_cast<int>(q.weights.rows); }
  BS_INLINE int heads() const { return static_cast<int>(q.weights.columns); }

  // A position less this is its column.
  BS_INLINE int origin(const Range& range) const { return from_starts ? range.start : 0; }
};

// There is a row, and k is not zero.
struct TopKProblem {
  const float* logits;
  int64_t stride;
  int rows;
  RowRanges ranges;
  Selection out;
  BlockTable table;
  Paging paging;
  int64_t pages;  // beyond them, a slot is -1

  // `position` counts from the row's start, or is -1.
  BS_INLINE void write(int64_t row, int index, int position) const {
    out.positions[row * out.position_stride + index] = position;
    if (out.slots == nullptr) return;
    int page = -1;
    if (position >= 0 && paging.page_of(position) < table.width) {
      const int sequence = static_cast<int>(row) / static_cast<int>(table.rows_per_sequence);
      page = table.pages[sequence * table.stride + paging.page_of(position)];
    }
    out.slots[row * out.slot_stride + index] =
        page >= 0 && page < pages ? page * paging.keys() + paging.key_of(position) : -1;
  }
};

// Of two of these, the larger is chosen first. No two in a row are equal.
inline constexpr int kPositionBits = 30;

BS_INLINE uint64_t merit_of(uint32_t rank, int position) {
  return uint64_t{rank} << 32 | ~(static_cast<uint32_t>(position) << (32 - kPositionBits));
}

BS_INLINE int position_of(uint64_t merit) {
  return static_cast<int>(~static_cast<uint32_t>(merit) >> (32 - kPositionBits));
}

}  // namespace blockscale::indexer

namespace blockscale::cpu {
void run(const Target& target, const indexer::WriteCacheProblem& problem);
void run(const Target& target, const indexer::GatherCacheProblem& problem);
void run(const Target& target, const indexer::LogitsProblem& problem);
void run(const Target& target, const indexer::TopKProblem& problem);
}  // namespace blockscale::cpu

namespace blockscale::gpu {
void run(const Target& target, const indexer::WriteCacheProblem& problem);
void run(const Target& target, const indexer::GatherCacheProblem& problem);
void run(const Target& target, const indexer::LogitsProblem& problem);
void run(const Target& target, const indexer::TopKProblem& problem);
}  // namespace blockscale::gpu
