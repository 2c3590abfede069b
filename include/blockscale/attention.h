// DeepSeek-V4's sparse attention. docs/attention.md has the mathematics.
#pragma once

#include <cstdint>

#include "blockscale/attention_views.h"
#include "blockscale/context.h"

namespace blockscale::attention {

inline constexpr int kHeadStep = 8;
inline constexpr int kMaxHeads = 128;
inline constexpr float kDefaultScale = 0.04419417382415922F;  // 512^-0.5

// Entries, and those of them that each token sees. One that does not exist is skipped.
struct Source {
  CacheView cache = {};
  MatrixView plain = {};  // in place of a cache: bfloat16 [N, 512], whose rows are the slots

  // Either a list for each token,
  IdView slots = {};  // [T, width]
  std::int64_t width = 0;
  const std::int32_t* lengths = nullptr;  // [T], or all `width`

  // or its request's entries in order. At position p there are (p + 1) / ratio of them, of which
  // the token sees the last `window`, or all if that is 0. This needs a cache.
  PageTable table = {};
  int ratio = 1;
  int window = 0;
};

// bfloat16 [T, heads, 512]. Strides count elements, and are multiples of 8, as is the alignment.
template <Access kAccess>
struct BasicHeadsView {
  Pointer<kAccess, void> data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = kEntrySize;
};
using HeadsView = BasicHeadsView<Access::kRead>;
using MutableHeadsView = BasicHeadsView<Access::kWrite>;

struct Sparse {
  std::int64_t token_count = 0;
  int heads = 0;
  HeadsView q;
  Source source;
  Source extra = {};            // shares the softmax
  const float* sink = nullptr;  // [heads]
  float scale = kDefaultScale;

  Tokens tokens = {};  // for page tables and rotations. Padding has no entries.
  // float32 [positions, 64], cosines then sines, with rows aligned to 16 bytes. A position outside
  // it is clamped.
  MatrixView rope = {};
  // Each head of q gets an RMS norm without weights, and RoPE, and is then rounded once.
  bool prepare_q = false;
  float norm_eps = 1e-6F;
  bool unrotate = false;  // the result gets the inverse RoPE before it is rounded
};

// At least one of `out` and `fp8` has data.
struct SparseOut {
  MutableHeadsView out = {};
  // [T, 512 heads] with rows aligned to 16 bytes: the bfloat16 result in blocks of 1 x 128, under
  // float32 powers of two.
  MutableFp8View fp8 = {};
  float* lse = nullptr;         // [T, heads]: without the sink, and -infinity without entries
  float* max_logits = nullptr;  // [T, heads]: scaled, and likewise
};

void sparse(const Context& context, const Sparse& arguments, const SparseOut& out);

}  // namespace blockscale::attention
