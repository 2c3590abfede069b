// What Hopper's attention kernels are given.
#pragma once

#include "core/attention/sparse.h"
#include "cuda/runtime/launch.h"
#include "plan/attention_plan.h"
#include "plan/divisor.h"

namespace blockscale::gpu::sm90 {

inline constexpr int kTileEntries = plan::kAttentionTileEntries;

// The columns that share a scale. In a cache the last strip is bfloat16.
inline constexpr int kStripColumns = attention::kCodesPerScale;
inline constexpr int kStrips = attention::kEntrySize / kStripColumns;

// A source in one form for all its kinds. Plain entries are pages of one.
struct Feed {
  const uint8_t* bytes;
  int64_t page_stride;
  uint32_t pages;
  int page_shift;
  // The slots, or the page table: a row for each token, or for each request.
  const uint32_t* words;
  int64_t row_words;
  uint32_t rows;
  uint32_t word_step;  // 2 for int64
  int entry_shift;     // from an entry's number to its word's
  int limit;           // no list reaches this entry
  plan::Divisor ratio;
  int window;
  bool is_derived;
  bool is_plain;
};

// The 32-bit words that the device's memory holds of a token.
enum Fact : uint8_t {
  kLength,
  kExtraLength,
  kPosition,
  kPositionTop,  // the word with the sign, which for int32 is the same one
  kWindowSlotTop,
  kRequest,
  kFacts
};

struct FactSource {
  const uint32_t* first;  // or null
  int64_t step;
};

struct AttentionParams {
  attention::SparseProblem problem;
  Feed feeds[2];
  FactSource facts[kFacts];
  bool is_cold;  // whether entries are likely to come from memory, and not from the L2
  int last_rope_row;
  float log2_scale;  // scores are kept as logarithms to the base 2
  int splits;        // the blocks of a cluster, which take a token's tiles in turn
};

// The grid has clusters along x, which take tokens in turn, and groups of heads along y. A cluster
// of several blocks takes only one token.
Kernel narrow_attention_kernel(int heads);
Kernel wide_attention_kernel();

}  // namespace blockscale::gpu::sm90
