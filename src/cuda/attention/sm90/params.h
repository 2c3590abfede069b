// What Hopper's attention kernels are given.
#pragma once

#include "core/attention/sparse.h"
#include "cuda/runtime/launch.h"

namespace blockscale::gpu::sm90 {

// A source in one form for all its kinds. Plain entries are pages of one.
struct Feed {
  const uint8_t* bytes;
  int64_t page_stride;
  uint32_t pages;
  int page_shift;
  // The slots, or the page table: a row for each token, or for each request.
  const uint32_t* words;
  int64_t row_words;
  uint32_t word_step;  // 2 for int64
  int entry_shift;     // from an entry's number to its word's
  bool is_derived;
  bool is_plain;
};

struct AttentionParams {
  attention::SparseProblem problem;
  Feed feeds[2];
  float log2_scale;  // scores are kept as logarithms to the base 2
  int splits;        // the blocks of a cluster, which take a token's tiles in turn
};

// The grid has a cluster for each token along x, and groups of heads along y. Unless it is split,
// the wide kernel takes fewer too.
Kernel narrow_attention_kernel(int heads);
Kernel wide_attention_kernel();

}  // namespace blockscale::gpu::sm90
