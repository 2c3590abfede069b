// The indexer. A task of the logits takes a run of one row's pages, and one of top-k a row.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "core/indexer/ragged.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

using namespace blockscale::indexer;

constexpr int kTaskKeys = 16 * kPageKeys;

// Value i goes to values[i * stride].
void decode(KeyFormat format, const KeyPlace<Access::kRead>& place, float* values, int64_t stride) {
  static const auto kE4m3 = [] {
    std::array<float, 256> table{};
    for (int byte = 0; byte < 256; ++byte) table.at(byte) = e4m3_to_float(byte);
    return table;
  }();
  for (int i = 0; i < kKeySize; ++i)
    values[i * stride] =
        format == KeyFormat::kFp8 ? kE4m3[place.codes[i]] : key_value(format, place, i);
}

// A task's buffer: a row's queries, then its weights, then a page.
constexpr int64_t buffer_floats(int64_t heads) {
  return heads * (kKeySize + 1) + kKeySize * kPageKeys;
}

void load_queries(const FloatKernels& isa, const Queries& q, int row, float* buffer) {
  const int64_t heads = q.weights.columns;
  for (int64_t h = 0; h < heads; ++h)
    decode(q.format, head_of(q, row, h), buffer + h * kKeySize, 1);
  isa.load_row(q.weights, row, false, buffer + heads * kKeySize);
}

void load_queries(const FloatKernels& isa, const RaggedLogitsProblem& problem, int row,
                  float* buffer) {
  const RawQueries& q = problem.q;
  const int token = problem.rows.first + row;
  const float* turns = problem.turns_of(token);
  for (int h = 0; h < problem.heads(); ++h) {
    float* values = buffer + int64_t{h} * kKeySize;
    std::ranges::transform(std::span(problem.head_of(token, h), kKeySize), values, bf16_to_float);
    for (int64_t pair = 0; pair < attention::kRotaryPairs; ++pair) {
      float* two = values + kPlainValues + 2 * pair;
      rotate_query(two[0], two[1], turns[pair], turns[attention::kRotaryPairs + pair]);
    }
    const float scale = query_scale(isa.amax(values, kKeySize)).value;
    uint8_t codes[kKeySize];
    isa.encode_fp8(values, kKeySize, scale, codes);
    decode(KeyFormat::kFp8, {codes, nullptr}, values, 1);
    buffer[problem.heads() * kKeySize + h] = problem.folded(load(q.weights, token, h), scale);
  }
}

// `buffer` holds the row's queries and weights. Short pages are scored in pairs.
void score(const FloatKernels& isa, const KeySource& keys, const std::int32_t* table, int64_t heads,
           Range part, float* out, float* buffer) {
  float* weights = buffer + heads * kKeySize;
  float* page_values = weights + heads;
  std::fill_n(page_values, kKeySize * kPageKeys, 0);
  const auto place_at = [&](int position) -> KeyPlace<Access::kRead> {
    const int index = keys.paging.page_of(position);
    const int page = table == nullptr ? index : table[index];
    if (!keys.has(page)) return {};
    return keys.place(page, keys.paging.key_of(position));
  };
  for (int base = part.start - part.start % kPageKeys; base < part.end; base += kPageKeys) {
    const int first = larger(part.start - base, 0);
    const int end = smaller(kPageKeys, part.end - base);
    for (int key = first; key < end; ++key) {
      if (const KeyPlace place = place_at(base + key); place.codes != nullptr)
        decode(keys.format, place, page_values + key, kPageKeys);
    }
    float sums[kPageKeys];
    isa.score_page(buffer, weights, heads, page_values, sums);
    for (int key = first; key < end; ++key) {
      const KeyPlace place = place_at(base + key);
      *out++ = place.codes != nullptr ? sums[key] * key_scale(keys.format, place) : -INFINITY;
    }
  }
}

// Leaves the best k merits, in no order.
void keep_best(std::span<uint64_t> merits, int64_t k) {
  if (std::ssize(merits) > k) std::ranges::nth_element(merits, merits.begin() + k, std::greater());
}

// The candidates are cut back to k whenever they fill this room.
constexpr int64_t kRoom = 2 * kMaxSelected;

// Returns the merits of the row's best k logits, by position. They lie in `merits`.
std::span<uint64_t> best_of(const float* logits, int length, int64_t k,
                            std::span<uint64_t> merits) {
  int64_t count = 0;
  uint64_t bar = 0;
  for (int p = 0; p < length; ++p) {
    const uint64_t merit = merit_of(rank_of(logits[p]), p);
    if (merit > bar) merits[count++] = merit;
    if (count < kRoom) continue;
    keep_best(merits, k);
    bar = merits[k];
    count = k;
  }
  keep_best(merits.first(count), k);
  const std::span best = merits.first(smaller(count, k));
  std::ranges::sort(best, {}, [](uint64_t merit) { return position_of(merit); });
  return best;
}

// Calls body(row, room for its candidates).
template <class Body>
void select_rows(const Context& context, int rows, int longest, const Body& body) {
  std::vector<uint64_t> memory(thread_count(context) * kRoom);
  parallel_for(context, rows, row_grain(longest), [&](int64_t begin, int64_t end) {
    const std::span merits(&memory[thread_index() * kRoom], kRoom);
    for (int64_t row = begin; row < end; ++row) body(static_cast<int>(row), merits);
  });
}

int longest_scored(const RaggedRows& rows) {
  int longest = 0;
  for (int row = 0; row < rows.count; ++row)
    longest = larger(longest, rows.scored_by(rows.place_of(row)).count);
  return longest;
}

}  // namespace

void run(const Target& target, const WriteCacheProblem& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  for_each_row(target.context, problem.keys.rows, kKeySize, [&](int64_t row, float* values) {
    const KeyPlace place = place_of(problem.cache, load_id(problem.slots, row, 0));
    if (place.codes == nullptr) return;
    isa.load_row(problem.keys, row, false, values);
    if (problem.cache.format == KeyFormat::kMxfp4) {
      isa.encode_fp4(values, {problem.keys, mxfp4_key(place)}, 0, 1);
      return;
    }
    const float scale = fp8_block_scale(problem.rule, isa.amax(values, kKeySize));
    store_block_scale(fp8_key(place), 0, 0, scale);
    isa.encode_fp8(values, kKeySize, scale, place.codes);
  });
}

void run(const Target& target, const GatherCacheProblem& problem) {
  const MutableKeysView& out = problem.out;
  const auto copy = [](uint8_t* to, const uint8_t* source, int bytes) {
    source == nullptr ? std::memset(to, 0, bytes) : std::memcpy(to, source, bytes);
  };
  parallel_for(target.context, out.count, row_grain(kKeySize), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const KeyPlace place = place_of(problem.cache, load_id(problem.slots, row, 0));
      copy(out.codes + row * out.code_stride, place.codes, code_bytes(problem.cache.format));
      copy(out.scales + row * out.scale_stride, place.scales, kScaleBytes);
    }
  });
}

void run(const Target& target, const LogitsProblem& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  const int64_t runs = ceil_div(problem.columns, kTaskKeys);
  const int64_t floats = buffer_floats(problem.heads());
  for_each_row(target.context, problem.rows() * runs, floats, [&](int64_t task, float* buffer) {
    const auto row = static_cast<int>(task / runs);
    const Range range = problem.ranges.of(row);
    const int origin = problem.origin(range);
    const auto first = static_cast<int>(task % runs * kTaskKeys);
    const int end = smaller(first + kTaskKeys, problem.columns);
    float* out = problem.out + row * problem.out_stride;
    if (problem.fill) std::fill(out + first, out + end, -INFINITY);
    const Range seen{larger(range.start - origin, first), smaller(range.end - origin, end)};
    if (seen.start >= seen.end) return;
    load_queries(isa, problem.q, row, buffer);
    score(isa, problem.keys, problem.keys.pages_of(row), problem.heads(),
          {seen.start + origin, seen.end + origin}, out + seen.start, buffer);
  });
}

void run(const Target& target, const RaggedLogitsProblem& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  const int64_t runs = ceil_div(longest_scored(problem.rows), kTaskKeys);
  const int64_t floats = buffer_floats(problem.heads());
  for_each_row(target.context, problem.rows.count * runs, floats, [&](int64_t task, float* buffer) {
    const auto row = static_cast<int>(task / runs);
    const TokenKeys seen = problem.rows.scored_by(problem.rows.place_of(row));
    const auto first = static_cast<int>(task % runs * kTaskKeys);
    if (first >= seen.count) return;
    load_queries(isa, problem, row, buffer);
    score(isa, problem.keys, problem.keys.pages_of(seen.request), problem.heads(),
          {first, smaller(first + kTaskKeys, seen.count)},
          problem.out + problem.rows.start_of(row) + first, buffer);
  });
}

void run(const Target& target, const TopKProblem& problem) {
  const int64_t k = problem.out.k;
  const auto select_row = [&](int row, std::span<uint64_t> room) {
    const Range range = problem.ranges.of(row);
    const std::span best = best_of(problem.logits + row * problem.stride + range.start,
                                   range.end - range.start, k, room);
    for (int i = 0; i < k; ++i)
      problem.write(row, i, i < std::ssize(best) ? position_of(best[i]) : -1);
  };
  select_rows(target.context, problem.rows, problem.ranges.limit, select_row);
}

void run(const Target& target, const RaggedTopKProblem& problem) {
  const RaggedRows& rows = problem.rows;
  const auto select_row = [&](int row, std::span<uint64_t> room) {
    const TokenKeys seen = rows.seen_by(rows.place_of(row));
    std::span<uint64_t> best;
    if (seen.count > rows.k)
      best = best_of(problem.logits + rows.start_of(row), seen.count, rows.k, room);
    for (int i = 0; i < rows.k; ++i)
      problem.write(row, seen, i, best.empty() ? i : position_of(best[i]));
    problem.write_length(row, seen);
  };
  select_rows(target.context, rows.count, larger(longest_scored(rows), rows.k), select_row);
}

}  // namespace blockscale::cpu
