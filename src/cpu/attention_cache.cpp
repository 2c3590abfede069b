#include "cpu/attention_cache.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/parallel.h"

namespace blockscale::cpu {

using namespace blockscale::attention;

InputScale encode_block(std::span<const float> values, uint8_t* codes) {
  uint32_t amax = 0;
  for (const float value : values) amax = larger(amax, magnitude_bits(value));
  const InputScale scale = entry_scale(amax);
  for (const float value : values)
    *codes++ = is_finite(scale.value) ? float_to_e4m3(value * scale.inverse) : 0;
  return scale;
}

void store_entry(const MutableCacheView& cache, int64_t slot,
                 std::span<const float, kEntrySize> values) {
  uint8_t* bytes = values_of(cache, slot);
  uint8_t* scales = scales_of(cache, slot);
  for (int block = 0; block < kScales; ++block) {
    const int first = block * kCodesPerScale;
    scales[block] = e8m0_of(encode_block(values.subspan(first, kCodesPerScale), bytes + first));
  }
  scales[kScales] = 0;
  std::array<uint16_t, kRotarySize> rotary{};
  std::ranges::transform(values.last<kRotarySize>(), rotary.begin(),
                         [](float value) { return float_to_bf16(value); });
  std::memcpy(bytes + kCodes, rotary.data(), sizeof(rotary));
}

void run(const Target& target, const WriteCacheProblem& problem) {
  for_each_row(target.context, problem.entries.rows, kEntrySize, [&](int64_t row, float* values) {
    const int64_t slot = load_id(problem.slots, row, 0);
    if (!has_slot(problem.cache, slot)) return;
    for (int i = 0; i < kEntrySize; ++i) values[i] = load(problem.entries, row, i);
    store_entry(problem.cache, slot, std::span<const float, kEntrySize>(values, kEntrySize));
  });
}

void run(const Target& target, const GatherCacheProblem& problem) {
  const auto gather = [&](int64_t row) {
    uint16_t* out = static_cast<uint16_t*>(problem.out.data) + row * problem.out.row_stride;
    const int64_t slot = load_id(problem.slots, row, 0);
    if (!has_slot(problem.cache, slot)) {
      std::fill_n(out, kEntrySize, 0);
      return;
    }
    const uint8_t* values = values_of(problem.cache, slot);
    const uint8_t* scales = scales_of(problem.cache, slot);
    for (int i = 0; i < kEntrySize; ++i) out[i] = entry_bits(values, scales, i);
  };
  parallel_for(target.context, problem.out.rows, row_grain(kEntrySize),
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) gather(row);
               });
}

}  // namespace blockscale::cpu
