// Appends tokens to a layer's caches: their window entries, the compressors' state, and the entries
// that they complete. docs/attention-cache.md has the mathematics.
#pragma once

#include <cstdint>
#include <optional>

#include "blockscale/attention_views.h"
#include "blockscale/context.h"
#include "blockscale/indexer.h"

namespace blockscale::attention {

// Tokens an entry. At the short ratio an entry also pools the tokens of the entry before it.
inline constexpr int kShortRatio = 4;
inline constexpr int kLongRatio = 128;

// Of a token's product and its row of state, for entries of `width` values: u, and then as many z.
constexpr int state_columns(int ratio, int width) { return (ratio == kShortRatio ? 4 : 2) * width; }

// Every matrix below has rows aligned to 16 bytes. One with T rows may have more, which are
// ignored.

// A row of state_columns() for each token, by its position. Row i of page p is in slot
// p * page_size + i.
struct StateView {
  float* rows = nullptr;
  std::int64_t pages = 0;
  int page_size = 4;             // a power of two from kMinPageSize to kMaxPageSize
  std::int64_t page_stride = 0;  // in floats
};

struct Window {
  MatrixView kv;           // [T, 512], before its norm
  MatrixView norm_weight;  // [1, 512]
  MutableCacheView cache;  // written at Tokens::window_slots
};

// What a compressor needs, whichever cache it fills. A slot that does not exist is not written.
struct Pooling {
  MatrixView product;      // float32 [T, state_columns()]
  MatrixView ape;          // float32 [ratio, state_columns() / 2]
  MatrixView norm_weight;  // [1, width]
  StateView state;
  PageTable state_table;  // finds the rows of earlier calls
  IdView state_slots;     // [T, 1]
  IdView slots;           // [T, 1]: of the entries. Only a token that completes one needs its slot.
};

struct Compressor {
  Pooling pooling;  // of width 512
  MutableCacheView cache;
};

struct KeyCompressor {
  Pooling pooling;                  // of width 128 and the short ratio
  indexer::MutableCacheView cache;  // FP8
};

// A request's tokens are neighbours, in the order of their positions. The caches and states may be
// views of one allocation.
struct Append {
  std::int64_t token_count = 0;
  Tokens tokens;  // one with a negative position is padding too
  // float32 [positions, 64], cosines then sines. A position beyond it takes the last row.
  MatrixView rope;
  std::optional<Window> window = std::nullopt;
  std::optional<Compressor> compressor = std::nullopt;
  std::optional<KeyCompressor> indexer = std::nullopt;  // never beside the long ratio
  float norm_eps = 1e-6F;
};

// One launch. However a request's tokens are cut into calls, the same bits are written.
void append(const Context& context, const Append& arguments);

}  // namespace blockscale::attention
