// Which scales a packed weight may hold.
#pragma once

#include "core/access.h"

namespace blockscale {

// E4M3 holds every E2M1 code times 2^-8 to 2^6.
inline constexpr int kLargestE4m3Span = 14;

// The scale bytes of an MXFP4 row. Blocks of zeros do not count: engines pad with any scale.
struct RowRange {
  int bottom;
  int top;

  // The row is E4M3 numbers times this, if its largest scale becomes 2^6.
  BS_INLINE float power() const { return e8m0_to_float(static_cast<uint8_t>(top)) / 64; }
};

BS_INLINE RowRange row_range(const QuantizedView& weight, int64_t row) {
  RowRange range{255, 0};
  for (int64_t block = 0; block < block_of(weight.format, weight.columns); ++block) {
    const int byte = scale_byte(weight, row, block);
    if ((byte < range.bottom || byte > range.top) && has_codes(weight, row, block))
      range = {smaller(range.bottom, byte), larger(range.top, byte)};
  }
  return range.bottom > range.top ? RowRange{133, 133} : range;
}

// Whether E4M3 and one float32 factor hold the row exactly.
BS_INLINE bool fits_e4m3(const QuantizedView& weight, int64_t row) {
  const RowRange range = row_range(weight, row);
  const float global_scale = load(weight.global_scale, row);
  return range.top - range.bottom <= kLargestE4m3Span &&
         global_scale * range.power() / range.power() == global_scale;
}

// A weight's checks are numbered row by row: the block scales, the global scale, then the range.
BS_INLINE int64_t checks_per_row(const QuantizedView& weight) {
  return block_of(weight.format, weight.columns) + 2;
}

BS_INLINE bool passes_check(const QuantizedView& weight, InputFormat input_format, int64_t row,
                            int64_t position) {
  const int64_t blocks = block_of(weight.format, weight.columns);
  if (position > blocks) return input_format != InputFormat::kFp8 || fits_e4m3(weight, row);
  if (position == blocks) return is_finite(load(weight.global_scale, row));
  const uint8_t byte = scale_byte(weight, row, position);
  return with_format(weight.format, [&]<class F>(F) { return F::is_packable(byte); });
}

}  // namespace blockscale
