#include <algorithm>
#include <array>
#include <cstring>

#include "core/attention/append.h"
#include "core/attention/pool.h"
#include "core/indexer/problems.h"
#include "cpu/attention_cache.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

using namespace blockscale::attention;

Stamp stamp_of(const Tokens& tokens, int token) {
  if (token < 0) return {};
  return make_stamp(position_of(tokens, token), request_of(tokens, token),
                    is_padding(tokens, token));
}

void normalize_and_rotate(const AppendProblem& problem, const MatrixView& weight, int position,
                          std::span<float> values) {
  const auto width = static_cast<int>(values.size());
  // Sums of few terms round less.
  Squares squares;
  for (int first = 0; first < width; first += 16) {
    Squares run;
    for (const float value : values.subspan(first, 16)) run.add(value);
    squares.add(run);
  }
  const float inv_rms = squares.inverse_rms(width, problem.norm_eps);
  for (int i = 0; i < width; ++i) values[i] = normalized(values[i], inv_rms, load(weight, 0, i));
  const float* angles = rope_row(problem.rope, position);
  const std::span rotary = values.last<kRotarySize>();
  for (int i = 0; i < kRotaryPairs; ++i)
    rotate_and_round(rotary[2 * i], rotary[2 * i + 1], angles[i], angles[kRotaryPairs + i]);
}

void write_window(const AppendProblem& problem, int token, Stamp stamp) {
  const Window& window = problem.window;
  const int64_t slot = load_id(problem.tokens.window_slots, token, 0);
  if (!has_slot(window.cache, slot)) return;
  std::array<float, kEntrySize> values{};
  for (int i = 0; i < kEntrySize; ++i) values[i] = load(window.kv, token, i);
  normalize_and_rotate(problem, window.norm_weight, stamp.position, values);
  store_entry(window.cache, slot, values);
}

void save(const Pooling& pooling, int token, Stamp stamp) {
  float* row = state_row(pooling, load_id(pooling.state_slots, token, 0));
  if (row == nullptr) return;
  const int64_t half = pooling.ape.columns;
  const float* product = float_row(pooling.product, token);
  const float* ape = float_row(pooling.ape, stamp.position % pooling.ape.rows);
  std::copy_n(product, half, row);
  for (int64_t i = 0; i < half; ++i) row[half + i] = product[half + i] + ape[i];
}

// Adds an entry's terms from `first` on.
template <int kTerms>
void add_terms(const AppendProblem& problem, const Pooling& pooling, int token, int first,
               std::span<Pool> pools) {
  const auto width = static_cast<int>(pools.size());
  const Stamp own = stamp_of(problem.tokens, token);
  std::array<Term, kTerms> terms{};
  std::array<const float*, kTerms> apes{};
  for (int i = 0; i < kTerms; ++i) {
    const int back = term_count(problem.ratio) - 1 - first - i;
    const int column = (first + i) / problem.ratio * width;
    terms[i] = find_term(pooling, token, own, back, stamp_of(problem.tokens, token - back));
    terms[i].row += column;
    apes[i] = float_row(pooling.ape, (first + i) % problem.ratio) + column;
  }
  for (int column = 0; column < width; ++column) {
    float scores[kTerms];
    float values[kTerms];
    for (int i = 0; i < kTerms; ++i) {
      const auto [row, origin] = terms[i];
      values[i] = origin == Origin::kNone ? 0 : row[column];
      scores[i] = origin == Origin::kNone ? -INFINITY : row[pooling.ape.columns + column];
      if (origin == Origin::kProduct) scores[i] += apes[i][column];
    }
    pools[column].add(scores, values);
  }
}

template <int kWidth>
std::array<float, kWidth> compress(const AppendProblem& problem, const Pooling& pooling, int token,
                                   Stamp stamp) {
  std::array<Pool, kWidth> pools;
  if (problem.ratio == kShortRatio) {
    add_terms<term_count(kShortRatio)>(problem, pooling, token, 0, pools);
  } else {
    for (int begin = 0; begin < kLongRatio; begin += kPartTerms) {
      std::array<Pool, kWidth> part;
      for (int first = begin; first < begin + kPartTerms; first += kPoolStep)
        add_terms<kPoolStep>(problem, pooling, token, first, part);
      for (int i = 0; i < kWidth; ++i) pools[i].merge(part[i]);
    }
  }
  std::array<float, kWidth> values{};
  std::ranges::transform(pools, values.begin(), &Pool::result);
  normalize_and_rotate(problem, pooling.norm_weight, stamp.position + 1 - problem.ratio, values);
  return values;
}

void append_token(const AppendProblem& problem, int token) {
  const Stamp stamp = stamp_of(problem.tokens, token);
  if (!stamp.is_live()) return;
  if (problem.window.kv.data != nullptr) write_window(problem, token, stamp);
  if (const Pooling& entries = problem.poolings[0]; entries.product.data != nullptr) {
    save(entries, token, stamp);
    const int64_t slot = load_id(entries.slots, token, 0);
    if (stamp.completes(problem.ratio) && has_slot(problem.cache, slot))
      store_entry(problem.cache, slot, compress<kEntrySize>(problem, entries, token, stamp));
  }
  if (const Pooling& keys = problem.poolings[1]; keys.product.data != nullptr) {
    save(keys, token, stamp);
    const auto place = indexer::place_of(problem.key_cache, load_id(keys.slots, token, 0));
    if (!stamp.completes(problem.ratio) || place.codes == nullptr) return;
    const InputScale scale =
        encode_block(compress<indexer::kKeySize>(problem, keys, token, stamp), place.codes);
    std::memcpy(place.scales, &scale.value, sizeof(scale.value));
  }
}

}  // namespace

void run(const Target& target, const AppendProblem& problem) {
  parallel_for(target.context, problem.token_count, 16, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token)
      append_token(problem, static_cast<int>(token));
  });
}

}  // namespace blockscale::cpu
