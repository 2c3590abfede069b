// Appending as its backends take it, and where the rows of an entry come from.
#pragma once

#include "blockscale/attention_append.h"
#include "core/attention/cache_layout.h"
#include "core/attention/tokens.h"
#include "core/target.h"

namespace blockscale::attention {

// There is a token, and a part. A part that is absent has no data, and caches without pages.
struct AppendProblem {
  int token_count;
  int ratio;  // of both compressors, or 0 without any
  float norm_eps;
  Tokens tokens;
  MatrixView rope;
  Window window;
  Pooling poolings[2];  // the entries', then the index keys'
  MutableCacheView cache;
  indexer::MutableCacheView key_cache;
};

// How many tokens an entry pools.
BS_INLINE constexpr int term_count(int ratio) { return ratio == kShortRatio ? 2 * ratio : ratio; }

// Which token of which request a row of the batch is.
struct Stamp {
  int position = -1;  // negative for padding
  int request = 0;

  BS_INLINE bool is_live() const { return position >= 0; }
  BS_INLINE bool completes(int ratio) const { return is_live() && (position + 1) % ratio == 0; }
};

BS_INLINE Stamp make_stamp(int64_t position, int64_t request, bool is_padding) {
  const bool is_live = !is_padding && position >= 0 && position < kMaxDimension;
  return {is_live ? static_cast<int>(position) : -1, static_cast<int>(request)};
}

BS_INLINE const float* float_row(const MatrixView& view, int64_t row) {
  return static_cast<const float*>(view.data) + row * view.row_stride;
}

// Null if the state has no such slot.
BS_INLINE float* state_row(const Pooling& pooling, int64_t slot) {
  const StateView& state = pooling.state;
  if (slot < 0 || slot >= state.pages * state.page_size) return nullptr;
  return state.rows + (slot >> page_shift(state.page_size)) * state.page_stride +
         (slot & (state.page_size - 1)) * pooling.product.columns;
}

enum class Origin : uint8_t {
  kNone,     // before the request's start, or on a page that does not exist: it has no weight
  kState,    // ape has been added
  kProduct,  // ape is still to be added
};

// One of the rows that an entry pools. `row` can be read whatever its origin.
struct Term {
  const float* row;
  Origin origin;
};

// Whether this call has the row `back` positions before that of a token. `own` is the token's
// stamp, and `earlier` that of the token so far before it in the batch.
BS_INLINE bool is_in_batch(Stamp own, int back, Stamp earlier) {
  return earlier.is_live() && earlier.position == own.position - back &&
         earlier.request == own.request;
}

// That row. This call's never come from the state, which other threads are still writing.
BS_INLINE Term find_term(const Pooling& pooling, int token, Stamp own, int back, Stamp earlier) {
  if (is_in_batch(own, back, earlier))
    return {float_row(pooling.product, token - back), Origin::kProduct};
  const Term none{float_row(pooling.product, 0), Origin::kNone};
  const int position = own.position - back;
  const PageTable& table = pooling.state_table;
  const int size = pooling.state.page_size;
  const int index = position >> page_shift(size);
  if (position < 0 || index >= table.width || own.request < 0 || own.request >= table.requests)
    return none;
  const int64_t page = table.pages[own.request * table.stride + index];
  const float* row = state_row(pooling, page * size + (position & (size - 1)));
  return row == nullptr ? none : Term{row, Origin::kState};
}

}  // namespace blockscale::attention

namespace blockscale::cpu {
void run(const Target& target, const attention::AppendProblem& problem);
}  // namespace blockscale::cpu

namespace blockscale::gpu {
void run(const Target& target, const attention::AppendProblem& problem);
}  // namespace blockscale::gpu
