// The indexer. A task of the logits takes a run of one row's pages, and one of top-k a row.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "core/indexer/problems.h"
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

// `buffer` has room for the row's queries and weights, and for a page.
void score(const FloatKernels& isa, const LogitsProblem& problem, int row, Range part, float* out,
           float* buffer) {
  const KeySource& keys = problem.keys;
  const int64_t heads = problem.heads();
  float* weights = buffer + heads * kKeySize;
  float* page_values = weights + heads;
  for (int64_t h = 0; h < heads; ++h)
    decode(problem.q.format, head_of(problem.q, row, h), buffer + h * kKeySize, 1);
  isa.load_row(problem.q.weights, row, false, weights);
  std::fill_n(page_values, kKeySize * kPageKeys, 0);
  const std::int32_t* table = keys.pages_of(row);
  for (int position = part.start; position < part.end;) {
    const int page = table == nullptr ? position / kPageKeys : table[position / kPageKeys];
    const int first = position % kPageKeys;
    const int end = smaller(kPageKeys, first + part.end - position);
    float sums[kPageKeys];
    const bool exists = keys.has(page);
    if (exists) {
      for (int key = first; key < end; ++key)
        decode(keys.format, keys.place(page, key), page_values + key, kPageKeys);
      isa.score_page(buffer, weights, heads, page_values, sums);
    }
    for (int key = first; key < end; ++key, ++position)
      *out++ = exists ? sums[key] * key_scale(keys.format, keys.place(page, key)) : -INFINITY;
  }
}

// Leaves the best k merits, in no order.
void keep_best(std::span<uint64_t> merits, int64_t k) {
  if (std::ssize(merits) > k) std::ranges::nth_element(merits, merits.begin() + k, std::greater());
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
  const int64_t floats = problem.heads() * (kKeySize + 1) + kKeySize * kPageKeys;
  for_each_row(target.context, problem.rows() * runs, floats, [&](int64_t task, float* buffer) {
    const auto row = static_cast<int>(task / runs);
    const Range range = problem.ranges.of(row);
    const int origin = problem.origin(range);
    const auto first = static_cast<int>(task % runs * kTaskKeys);
    const int end = smaller(first + kTaskKeys, problem.columns);
    float* out = problem.out + row * problem.out_stride;
    if (problem.fill) std::fill(out + first, out + end, -INFINITY);
    const Range seen{larger(range.start - origin, first), smaller(range.end - origin, end)};
    if (seen.start < seen.end)
      score(isa, problem, row, {seen.start + origin, seen.end + origin}, out + seen.start, buffer);
  });
}

void run(const Target& target, const TopKProblem& problem) {
  // The candidates are cut back to k whenever they fill this room.
  constexpr int64_t kRoom = 2 * kMaxSelected;
  const int64_t k = problem.out.k;
  std::vector<uint64_t> memory(thread_count(target.context) * kRoom);
  parallel_for(target.context, problem.rows, row_grain(problem.ranges.limit),
               [&](int64_t begin, int64_t end) {
                 const std::span merits(&memory[thread_index() * kRoom], kRoom);
                 for (int64_t row = begin; row < end; ++row) {
                   const Range range = problem.ranges.of(row);
                   int64_t count = 0;
                   uint64_t bar = 0;
                   for (int p = range.start; p < range.end; ++p) {
                     const uint64_t merit = merit_of(
                         rank_of(problem.logits[row * problem.stride + p]), p - range.start);
                     if (merit > bar) merits[count++] = merit;
                     if (count < kRoom) continue;
                     keep_best(merits, k);
                     bar = merits[k];
                     count = k;
                   }
                   keep_best(merits.first(count), k);
                   count = smaller(count, k);
                   std::ranges::sort(merits.first(count), {},
                                     [](uint64_t merit) { return position_of(merit); });
                   for (int i = 0; i < k; ++i)
                     problem.write(row, i, i < count ? position_of(merits[i]) : -1);
                 }
               });
}

}  // namespace blockscale::cpu
