// The sparse-attention indexer: a cache of keys, their logits, and the best of those.
//
//   logit[row, p] = sum over heads h of weights[row, h] * max(0, q[row, h] . key[p]) * scale[p]
//
// All arrays are in the device's memory. Lengths, starts and ends are clamped to what exists.
#pragma once

#include <cstdint>

#include "blockscale/attention_views.h"
#include "blockscale/quantize.h"
#include "blockscale/route.h"

namespace blockscale::indexer {

inline constexpr int kKeySize = 128;  // values in a key, and in a query's head
inline constexpr int kPageKeys = 64;
inline constexpr int kShortPageKeys = 32;
inline constexpr std::int64_t kMaxHeads = 512;
inline constexpr std::int64_t kMaxSelected = 4096;
inline constexpr std::int64_t kMaxRows = std::int64_t{1} << 26;

// A key has four bytes of scales: a float32, or an E8M0 byte for each 32 values.
enum class KeyFormat : std::uint8_t { kFp8, kMxfp4 };
inline constexpr int kScaleBytes = 4;

constexpr int code_bytes(KeyFormat format) {
  return format == KeyFormat::kFp8 ? kKeySize : kKeySize / 2;
}
constexpr int page_bytes(KeyFormat format, int page_keys = kPageKeys) {
  return page_keys * (code_bytes(format) + kScaleBytes);
}

// Strides below count bytes. Scales are aligned to 4 of them.

// A page holds the codes of its keys, then their scales. Key t of page p is in slot
// p * page_keys + t.
template <Access kAccess>
struct BasicCacheView {
  KeyFormat format = KeyFormat::kFp8;
  Pointer<kAccess, std::uint8_t> bytes = nullptr;
  std::int64_t pages = 0;
  std::int64_t page_stride = 0;
  int page_keys = kPageKeys;  // or kShortPageKeys
};
using CacheView = BasicCacheView<Access::kRead>;
using MutableCacheView = BasicCacheView<Access::kWrite>;

template <Access kAccess>
struct BasicKeysView {
  KeyFormat format = KeyFormat::kFp8;
  std::int64_t count = 0;
  Pointer<kAccess, std::uint8_t> codes = nullptr;
  std::int64_t code_stride = 0;
  Pointer<kAccess, std::uint8_t> scales = nullptr;
  std::int64_t scale_stride = kScaleBytes;
};
using KeysView = BasicKeysView<Access::kRead>;
using MutableKeysView = BasicKeysView<Access::kWrite>;

constexpr CacheView read_only(const MutableCacheView& view) {
  return {view.format, view.bytes, view.pages, view.page_stride, view.page_keys};
}

constexpr KeysView read_only(const MutableKeysView& view) {
  return {view.format, view.count, view.codes, view.code_stride, view.scales, view.scale_stride};
}

// Quantizes `keys` [T, 128] into `slots` [T, 1]. A slot outside the cache is skipped. `rule` is for
// FP8; MXFP4 rounds its scales up.
void write_cache(const Context& context, const MutableCacheView& cache, const MatrixView& keys,
                 const IdView& slots, const Fp8Rule& rule = {true, 1e-4F});

// A slot outside the cache gives zeros.
void gather_cache(const Context& context, const CacheView& cache, const IdView& slots,
                  const MutableKeysView& out);

// FP8 queries have no scales: fold those into the weights.
struct Queries {
  KeyFormat format = KeyFormat::kFp8;
  MatrixView weights;  // [rows, heads]; heads is a multiple of 8
  const std::uint8_t* codes = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
  const std::uint8_t* scales = nullptr;  // for MXFP4, a contiguous [rows, heads, 4]
};

// The pages of each sequence. Consecutive rows share one.
struct BlockTable {
  const std::int32_t* pages = nullptr;
  std::int64_t rows_per_sequence = 1;
  std::int64_t width = 0;
  std::int64_t stride = 0;  // in entries
};

enum class Precision : std::uint8_t {
  kExact,  // as float32 would give, up to the order of its sums
  kFast,   // FP8 tensor cores may sum, to about 14 bits
};

// Row r sees the first lengths[r] keys of its sequence. A page outside the cache gives -infinity.
struct Paged {
  Queries q;
  CacheView cache;
  const std::int32_t* lengths = nullptr;
  BlockTable table;
  std::int64_t max_len = 0;
  Precision precision = Precision::kExact;
};

// Row r sees the keys from starts[r] up to ends[r].
struct Unpaged {
  Queries q;
  KeysView keys;
  const std::int32_t* starts = nullptr;
  const std::int32_t* ends = nullptr;
  Precision precision = Precision::kExact;
};

struct LogitsOut {
  MutableMatrixView logits;  // float32
  bool fill = true;          // sets what a row does not see to -infinity
};

// `out` is [rows, max_len].
void paged_logits(const Context& context, const Paged& arguments, const LogitsOut& out);

// `out` has a column for each key. With `from_starts`, it has any number, counted from a row's
// start.
void logits(const Context& context, const Unpaged& arguments, const LogitsOut& out,
            bool from_starts = false);

// For each row, k positions counted from its start: ascending, then -1. Strides count entries.
struct Selection {
  std::int64_t k = 0;
  std::int32_t* positions = nullptr;
  std::int64_t position_stride = 0;
  std::int32_t* slots = nullptr;  // if set, it gets their slots in the cache too
  std::int64_t slot_stride = 0;
};

struct TopKArguments {
  MatrixView logits;                     // float32
  const std::int32_t* starts = nullptr;  // or all 0
  const std::int32_t* ends = nullptr;
  BlockTable table = {};      // for the slots
  int page_keys = kPageKeys;  // likewise, as in a cache
};

// Ties go to the lower position, -0 equals +0, and NaN ranks last.
void top_k(const Context& context, const TopKArguments& arguments, const Selection& out);

// top_k of the logits, of which no more than `workspace_bytes` exist at a time.
inline constexpr std::int64_t kDefaultWorkspaceBytes = std::int64_t{256} << 20;
void paged_select(const Context& context, const Paged& arguments, const Selection& out,
                  std::int64_t workspace_bytes = kDefaultWorkspaceBytes);
void select(const Context& context, const Unpaged& arguments, const Selection& out,
            std::int64_t workspace_bytes = kDefaultWorkspaceBytes);

inline constexpr std::int64_t kMaxRawHeads = 128;

// As DeepSeek-V4's projections give them. The last 64 values of each head get RoPE, and the head
// becomes FP8 under a power of two. That and (128 heads)^-0.5 are folded into its weight.
struct RawQueries {
  MatrixView weights;             // [T, heads]; heads is a multiple of 8
  const void* values = nullptr;   // bfloat16 [T, heads, 128], with heads aligned to 16 bytes
  std::int64_t token_stride = 0;  // in values
  std::int64_t head_stride = kKeySize;
  // float32 [positions, 64], cosines then sines, with rows aligned to 16 bytes. A position outside
  // it is clamped.
  MatrixView rope;
};

// A token at position p sees the first (p + 1) / ratio keys of its request, as far as `max_len` and
// both tables reach. Padding sees none, nor does a token whose request is outside the tables.
struct Ragged {
  RawQueries q;
  attention::Tokens tokens;
  CacheView cache;  // FP8
  attention::PageTable table;
  std::int64_t max_len = 0;  // in keys
  int ratio = 4;
  // The pages of the attention's cache, which has an entry for each key.
  attention::PageTable slot_table;
  int page_size = kPageKeys;
  Precision precision = Precision::kExact;
};

// For each token, the slots of its best k keys, in the keys' order, and then -1.
struct SlotLists {
  std::int64_t k = 0;
  std::int32_t* slots = nullptr;
  std::int64_t stride = 0;          // in entries
  std::int32_t* lengths = nullptr;  // [T]
};

// It holds the logits of 512 tokens with a max_len of 2^18, so a decode batch takes two launches.
inline constexpr std::int64_t kDefaultRaggedWorkspaceBytes = std::int64_t{512} << 20;
void select_slots(const Context& context, const Ragged& arguments, const SlotLists& out,
                  std::int64_t workspace_bytes = kDefaultRaggedWorkspaceBytes);

}  // namespace blockscale::indexer
