// Sparse attention. A task is some heads of one token, and decodes its entries a tile at a time.
#include <algorithm>
#include <array>
#include <utility>

#include "core/attention/sparse_softmax.h"
#include "core/quantize/rmsnorm.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

using namespace attention;

constexpr int kTile = 16;
constexpr int64_t kRow = kEntrySize;
constexpr int kFp8Block = 128;

void round_to_bf16(float* values, int count) {
#pragma omp simd
  for (int i = 0; i < count; ++i) values[i] = bf16_to_float(float_to_bf16(values[i]));
}

void widen(const uint16_t* bits, float* row) {
  for (int i = 0; i < kEntrySize; ++i) row[i] = bf16_to_float(bits[i]);
}

// As entry_bits(), in loops that are several times as fast.
void decode(const CacheView& cache, int slot, float* row) {
  static const auto codes = [] {
    std::array<float, 256> table{};
    for (int byte = 0; byte < 256; ++byte) table[byte] = e4m3_to_float(static_cast<uint8_t>(byte));
    return table;
  }();
  const uint8_t* values = values_of(cache, slot);
  const uint8_t* scales = scales_of(cache, slot);
  for (int first = 0; first < kCodes; first += kCodesPerScale) {
    const float scale = e8m0_to_float(scales[first / kCodesPerScale]);
    for (int i = first; i < first + kCodesPerScale; ++i) row[i] = codes[values[i]] * scale;
  }
  round_to_bf16(row, kCodes);
  for (int i = kCodes; i < kEntrySize; ++i) row[i] = bf16_to_float(entry_bits(values, scales, i));
}

float dot(const float* a, const float* b) {
  constexpr int kLanes = 32;
  float sums[kLanes] = {};
  for (int first = 0; first < kEntrySize; first += kLanes) {
    for (int i = 0; i < kLanes; ++i) sums[i] += a[first + i] * b[first + i];
  }
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

class Heads {
 public:
  static int64_t floats(int count) { return (kTile + 2 * count) * kRow; }

  Heads(const FloatKernels& isa, const SparseProblem& problem, int64_t token, int first, int count,
        float* buffer)
      : isa_(isa),
        problem_(problem),
        token_(token),
        first_(first),
        count_(count),
        tile_(buffer),
        q_(tile_ + kTile * kRow),
        sums_(q_ + count * kRow) {}

  void attend() {
    for (int head = 0; head < count_; ++head) load_query(first_ + head, q_ + head * kRow);
    std::fill_n(sums_, count_ * kRow, 0.0F);
    add(problem_.source);
    add(problem_.extra);
    for (int head = 0; head < count_; ++head)
      finish(first_ + head, softmax_[head], sums_ + head * kRow);
  }

 private:
  void turn(float* row, float direction) const {
    const float* rope = rope_row(problem_.rope, position_of(problem_.tokens, token_));
    for (int pair = 0; pair < kRotaryPairs; ++pair) {
      rotate(row[kCodes + 2 * pair], row[kCodes + 2 * pair + 1], rope[pair],
             direction * rope[kRotaryPairs + pair]);
    }
  }

  void load_query(int head, float* row) const {
    widen(head_at(problem_.q, token_, head), row);
    if (!problem_.prepare_q) return;
    const float inv_rms = inverse_rms(dot(row, row), kEntrySize, problem_.norm_eps);
    for (int i = 0; i < kEntrySize; ++i) row[i] *= inv_rms;
    turn(row, 1);
    round_to_bf16(row, kEntrySize);
  }

  void add(const Source& source) {
    const List list = list_of(source, problem_.tokens, token_);
    int held = 0;
    for (int index = 0; index < list.length; ++index) {
      const int slot = slot_at(source, list, token_, index);
      if (slot < 0) continue;
      float* row = tile_ + held++ * kRow;
      is_plain(source) ? widen(plain_entry(source, slot), row) : decode(source.cache, slot, row);
      if (held == kTile) add_tile(std::exchange(held, 0));
    }
    if (held > 0) add_tile(held);
  }

  void add_tile(int entries) {
    const float scale = problem_.scale;
    for (int head = 0; head < count_; ++head) {
      Softmax& softmax = softmax_[head];
      float* sums = sums_ + head * kRow;
      float scores[kTile];
      float top = kNoScore;
      for (int entry = 0; entry < entries; ++entry) {
        scores[entry] = score_of(dot(q_ + head * kRow, tile_ + entry * kRow), scale);
        top = larger(top, scores[entry]);
      }
      const float factor = softmax.raise_top(top, scale);
      for (int i = 0; i < kEntrySize; ++i) sums[i] *= factor;
      for (int entry = 0; entry < entries; ++entry) {
        const float weight = softmax.weight(scores[entry], scale);
        softmax.sum += weight;
        const float* row = tile_ + entry * kRow;
#pragma omp simd
        for (int i = 0; i < kEntrySize; ++i) sums[i] += weight * row[i];
      }
    }
  }

  void finish(int head, const Softmax& softmax, float* row) const {
    softmax.store_statistics(problem_, token_, head);
    const float normalizer = softmax.normalizer(problem_, head);
    for (int i = 0; i < kEntrySize; ++i) row[i] *= normalizer;
    if (problem_.unrotate && !softmax.is_empty()) turn(row, -1);
    round_to_bf16(row, kEntrySize);
    const SparseOut& result = problem_.result;
    if (result.out.data != nullptr) {
      uint16_t* bits = head_at(result.out, token_, head);
      for (int i = 0; i < kEntrySize; ++i) bits[i] = float_to_bf16(row[i]);
    }
    if (result.fp8.codes == nullptr) return;
    for (int first = 0; first < kEntrySize; first += kFp8Block) {
      const int64_t column = head * kRow + first;
      const float scale = fp8_block_scale(kInputRule, isa_.amax(row + first, kFp8Block));
      store_block_scale(result.fp8, token_, column, scale);
      isa_.encode_fp8(row + first, kFp8Block, scale,
                      result.fp8.codes + token_ * result.fp8.code_row_stride + column);
    }
  }

  const FloatKernels& isa_;
  const SparseProblem& problem_;
  int64_t token_;
  int first_;
  int count_;
  float* tile_;
  float* q_;
  float* sums_;
  Softmax softmax_[kMaxHeads];
};

}  // namespace

void run(const Target& target, const attention::SparseProblem& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  // Each task decodes all entries, so heads part only to occupy the threads.
  const int heads = problem.token_count < thread_count(target.context) ? kHeadStep : problem.heads;
  const int parts = problem.heads / heads;
  const int64_t floats = Heads::floats(heads);
  const auto buffers =
      std::make_unique_for_overwrite<float[]>(thread_count(target.context) * floats);
  parallel_for(target.context, problem.token_count * parts, 1, [&](int64_t task, int64_t) {
    const int first = static_cast<int>(task % parts) * heads;
    Heads(isa, problem, task / parts, first, heads, buffers.get() + thread_index() * floats)
        .attend();
  });
}

}  // namespace blockscale::cpu
