// One head's softmax, taken a tile of entries at a time.
//
// A score is a dot product with the scale's sign but not its size, so that no finite scale makes it
// overflow. An entry that does not exist has kNoScore.
#pragma once

#include <cmath>

#include "core/attention/sparse.h"

namespace blockscale::attention {

inline constexpr float kNoScore = -INFINITY;

BS_INLINE float score_of(float dot, float scale) { return scale < 0 ? -dot : dot; }

struct Softmax {
  float top = kNoScore;
  float sum = 0;  // of the weights

  BS_INLINE float weight(float score, float scale) const {
    return score == kNoScore ? 0 : expf((score - top) * fabsf(scale));
  }

  // Returns the factor for all that was weighed before.
  BS_INLINE float raise_top(float score, float scale) {
    const float before = top;
    top = fmaxf(top, score);
    const float factor = weight(before, scale);
    sum *= factor;
    return factor;
  }

  BS_INLINE bool is_empty() const { return sum == 0; }
  BS_INLINE float max_logit(float scale) const {
    return is_empty() ? kNoScore : top * fabsf(scale);
  }

  // What turns the weighted sum of the entries into the result.
  BS_INLINE float normalizer(const SparseProblem& problem, int head) const {
    if (is_empty()) return 0;
    if (problem.sink == nullptr || problem.sink[head] == kNoScore) return 1 / sum;
    return 1 / (sum + expf(problem.sink[head] - max_logit(problem.scale)));
  }

  BS_INLINE void store_statistics(const SparseProblem& problem, int64_t token, int head) const {
    const int64_t index = token * problem.heads + head;
    const float largest = max_logit(problem.scale);
    if (problem.result.max_logits != nullptr) problem.result.max_logits[index] = largest;
    if (problem.result.lse != nullptr) problem.result.lse[index] = largest + logf(sum);
  }
};

template <Access kAccess>
BS_INLINE auto* head_at(const BasicHeadsView<kAccess>& view, int64_t token, int head) {
  return static_cast<Pointer<kAccess, uint16_t>>(view.data) + token * view.token_stride +
         head * view.head_stride;
}

BS_INLINE const uint16_t* plain_entry(const Source& source, int slot) {
  return static_cast<const uint16_t*>(source.plain.data) + slot * source.plain.row_stride;
}

}  // namespace blockscale::attention
