// Selection for ragged tokens: what each sees, how its query is prepared, and where its slots go.
#pragma once

#include "core/attention/tokens.h"
#include "core/indexer/problems.h"

namespace blockscale::indexer {

inline constexpr int kPlainValues = kKeySize - attention::kRotarySize;  // before the rotated ones

// The model rounds rotated values to bfloat16 before it quantizes them.
BS_INLINE void rotate_query(float& a, float& b, float cosine, float sine) {
  attention::rotate(a, b, cosine, sine);
  a = bf16_to_float(float_to_bf16(a));
  b = bf16_to_float(float_to_bf16(b));
}

// Of a head whose largest magnitude_bits() are these.
BS_INLINE InputScale query_scale(uint32_t amax_bits) {
  constexpr float kFloor = 1e-4F;
  return input_scale(larger(amax_bits, float_bits(kFloor)));
}

struct TokenPlace {
  int64_t position;
  int request;
  bool is_padding;
};

// The first `count` keys of a request.
struct TokenKeys {
  int request = 0;
  int count = 0;
};

// The tokens whose logits exist at one time. Row r is token first + r.
struct RaggedRows {
  attention::Tokens tokens;
  int first;
  int count;
  int requests;
  int ratio;
  int limit;  // of a token's keys
  int k;

  BS_INLINE TokenPlace place_of(int row) const {
    const int token = first + row;
    return {attention::position_of(tokens, token),
            static_cast<int>(attention::request_of(tokens, token)),
            attention::is_padding(tokens, token)};
  }

  BS_INLINE TokenKeys seen_by(const TokenPlace& token) const {
    constexpr int64_t kLastPosition = (int64_t{1} << 32) - 2;
    const auto [position, request, is_padding] = token;
    if (is_padding || position < 0 || request < 0 || request >= requests) return {};
    const uint32_t keys =
        static_cast<uint32_t>(smaller(position, kLastPosition) + 1) / static_cast<uint32_t>(ratio);
    return {request, static_cast<int>(smaller<uint32_t>(keys, limit))};
  }

  // A token that keeps all its keys needs no logits.
  BS_INLINE TokenKeys scored_by(const TokenPlace& token) const {
    const TokenKeys seen = seen_by(token);
    return seen.count > k ? seen : TokenKeys{};
  }

  // Of the row's logits.
  BS_INLINE int64_t start_of(int row) const { return int64_t{row} * limit; }
};

// There is a row. Only the logits that a row scores are written.
struct RaggedLogitsProblem {
  RaggedRows rows;
  RawQueries q;
  float factor;    // of all weights
  KeySource keys;  // FP8, with a sequence for each request
  Precision precision;
  float* out;

  BS_INLINE int heads() const { return static_cast<int>(q.weights.columns); }

  BS_INLINE const uint16_t* head_of(int token, int head) const {
    return static_cast<const uint16_t*>(q.values) + token * q.token_stride + head * q.head_stride;
  }

  // The token's cosines, and then its sines.
  BS_INLINE const float* turns_of(int token) const {
    return attention::rope_row(q.rope, attention::position_of(rows.tokens, token));
  }

  BS_INLINE float folded(float weight, float head_scale) const {
    return weight * factor * head_scale;
  }
};

// There is a row.
struct RaggedTopKProblem {
  RaggedRows rows;
  const float* logits;
  attention::PageTable table;  // of the attention's cache
  int page_shift;
  SlotLists out;

  BS_INLINE const std::int32_t* page_of(const TokenKeys& seen, int key) const {
    return table.pages + seen.request * table.stride + (key >> page_shift);
  }

  // A key that the row does not see gives -1, as does a page that has no 32-bit slots.
  BS_INLINE void write(int row, const TokenKeys& seen, int index, int key) const {
    const auto page = static_cast<uint32_t>(key < seen.count ? *page_of(seen, key) : -1);
    const uint32_t slot = page << page_shift | (key & ((1 << page_shift) - 1));
    out.slots[(rows.first + row) * out.stride + index] =
        page < 1U << (31 - page_shift) ? static_cast<int>(slot) : -1;
  }

  BS_INLINE void write_length(int row, const TokenKeys& seen) const {
    out.lengths[rows.first + row] = smaller(seen.count, rows.k);
  }
};

}  // namespace blockscale::indexer

namespace blockscale::cpu {
void run(const Target& target, const indexer::RaggedLogitsProblem& problem);
void run(const Target& target, const indexer::RaggedTopKProblem& problem);
}  // namespace blockscale::cpu

namespace blockscale::gpu {
void run(const Target& target, const indexer::RaggedLogitsProblem& problem);
void run(const Target& target, const indexer::RaggedTopKProblem& problem);
}  // namespace blockscale::gpu
