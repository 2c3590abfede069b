// Sparse attention as its backends take it, and the entries that a token sees.
#pragma once

#include "blockscale/attention.h"
#include "core/attention/cache_layout.h"
#include "core/attention/tokens.h"
#include "core/target.h"

namespace blockscale::attention {

struct SparseProblem : Sparse {
  SparseOut result;
};

BS_INLINE bool is_plain(const Source& source) { return source.plain.data != nullptr; }
BS_INLINE bool is_derived(const Source& source) { return source.table.pages != nullptr; }

// At most kMaxDimension, so a slot that exists fits an int.
BS_INLINE int64_t slot_count(const Source& source) {
  return is_plain(source) ? source.plain.rows : source.cache.pages * source.cache.page_size;
}

// No token's list is longer.
BS_INLINE int64_t longest_list(const Source& source) {
  if (!is_derived(source)) return source.width;
  const int64_t mapped = source.table.width * source.cache.page_size;
  return source.window > 0 ? smaller<int64_t>(source.window, mapped) : mapped;
}

// One token's list in one source.
struct List {
  int length = 0;
  int first = 0;  // for a derived list: the number of its first entry, in `request`
  int request = 0;
};

// What the device's memory says of a token. Only a derived list needs the last two.
struct Standing {
  bool is_padding = false;
  int64_t position = 0;
  int64_t request = 0;
};

// `given_length` is the token's entry in `source.lengths`, or else the width.
BS_INLINE List list_of(const Source& source, const Standing& standing, int given_length) {
  if (standing.is_padding) return {};
  if (!is_derived(source))
    return {larger(smaller(given_length, static_cast<int>(source.width)), 0)};
  const int64_t request = standing.request;
  const int64_t position = smaller(standing.position, kMaxDimension);
  if (position < 0 || request < 0 || request >= source.table.requests) return {};
  const int end = static_cast<int>(position + 1) / source.ratio;
  const int first = source.window > 0 ? larger(end - source.window, 0) : 0;
  const int64_t mapped = source.table.width * source.cache.page_size;
  return {larger(static_cast<int>(smaller<int64_t>(end, mapped)) - first, 0), first,
          static_cast<int>(request)};
}

BS_INLINE List list_of(const Source& source, const Tokens& tokens, int64_t token) {
  Standing standing{is_padding(tokens, token)};
  if (is_derived(source)) {
    standing.position = position_of(tokens, token);
    standing.request = request_of(tokens, token);
  }
  return list_of(
      source, standing,
      source.lengths == nullptr ? static_cast<int>(source.width) : source.lengths[token]);
}

// The slot at `index` of a list, which is below its length, or -1 if there is no such entry.
BS_INLINE int slot_at(const Source& source, const List& list, int64_t token, int index) {
  int64_t slot = 0;
  if (is_derived(source)) {
    const int entry = list.first + index;
    const int size = source.cache.page_size;
    const int64_t row = list.request * source.table.stride;
    slot = int64_t{source.table.pages[row + (entry >> page_shift(size))]} * size +
           (entry & (size - 1));
  } else {
    slot = load_id(source.slots, token, index);
  }
  return slot >= 0 && slot < slot_count(source) ? static_cast<int>(slot) : -1;
}

}  // namespace blockscale::attention

namespace blockscale::cpu {
void run(const Target& target, const attention::SparseProblem& problem);
}  // namespace blockscale::cpu

namespace blockscale::gpu {
void run(const Target& target, const attention::SparseProblem& problem);
}  // namespace blockscale::gpu
