// Ragged tokens: their requests, pages and rotations.
#pragma once

#include "blockscale/attention_views.h"
#include "core/access.h"

namespace blockscale::attention {

inline constexpr int kRotaryPairs = kRotarySize / 2;

BS_INLINE bool is_padding(const Tokens& tokens, int64_t token) {
  return tokens.window_slots.data != nullptr && load_id(tokens.window_slots, token, 0) < 0;
}

BS_INLINE int64_t position_of(const Tokens& tokens, int64_t token) {
  return load_id(tokens.positions, token, 0);
}

BS_INLINE int64_t request_of(const Tokens& tokens, int64_t token) {
  return tokens.requests == nullptr ? token : tokens.requests[token];
}

// The cosines of a position, and then its sines.
BS_INLINE const float* rope_row(const MatrixView& rope, int64_t position) {
  const int64_t row = larger(smaller(position, rope.rows - 1), int64_t{0});
  return static_cast<const float*>(rope.data) + row * rope.row_stride;
}

// Turns two neighbouring values. The inverse takes the negated sine.
BS_INLINE void rotate(float& a, float& b, float cosine, float sine) {
  const float first = a * cosine - b * sine;
  b = a * sine + b * cosine;
  a = first;
}

}  // namespace blockscale::attention
