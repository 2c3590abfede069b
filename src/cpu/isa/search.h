// The search for a row's block scales. See multiply.h for `Isa`.
#pragma once

#include "core/access.h"
#include "core/quantize/search.h"

namespace blockscale::cpu {

template <class Isa>
struct SearchLoops {
  template <Format kFormat>
  static void search_as(const float* values, const float* importance,
                        const MutableQuantizedView& out, int64_t row) {
    constexpr int kBlock = block_size(kFormat);
    for (int64_t column = 0; column < out.columns; column += kBlock) {
      const float* block = values + column;
      uint8_t& byte = scale_byte(out, row, column / kBlock);
      const BlockScale scale =
          BlockSearch<kFormat>(block, importance + column, load(out.global_scale, row)).best(byte);
      byte = scale.byte;
      uint32_t nibbles[kBlock];
      for (int i = 0; i < kBlock; ++i) nibbles[i] = encode(block[i], scale.multiplier);
      const uint32_t mask = scale.has_codes ? 0xFF : 0;
      uint8_t* codes = &code_byte(out, row, column / 2);
      for (int64_t i = 0; i < kBlock / 2; ++i)
        codes[i] = (nibbles[2 * i] | nibbles[2 * i + 1] << 4) & mask;
    }
  }

  static void search_row(const float* values, const float* importance,
                         const MutableQuantizedView& out, int64_t row) {
    with_format(out.format,
                [&]<class F>(F) { search_as<F::kFormat>(values, importance, out, row); });
  }
};

}  // namespace blockscale::cpu
