// The swizzled layout of scales: tiles of 128 rows x 4 columns, 512 bytes each, row by row.
#pragma once

#include <cstring>

#include "blockscale/swizzle.h"
#include "core/base.h"

namespace blockscale::scale_tiles {

inline constexpr int kRows = 128;
inline constexpr int kColumns = 4;

// A line is 16 adjacent bytes: a tile's rows r, r + 32, r + 64 and r + 96.
inline constexpr int kLines = 32;

BS_INLINE constexpr int64_t offset(int64_t row, int64_t column, int64_t columns) {
  const int64_t tile = row / kRows * ceil_div(columns, kColumns) + column / kColumns;
  return tile * kRows * kColumns + row % kLines * 16 + row % kRows / kLines * kColumns +
         column % kColumns;
}

// The plain rows that fill one row of tiles.
struct Band {
  int64_t first_row = 0;
  int64_t end_row = 0;
};

struct alignas(16) Line {
  uint32_t words[4];
};

BS_INLINE Line gather_line(const ScaleBytes& plain, int64_t batch, const Band& band, int line,
                           int64_t column) {
  Line result{};
  BS_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int64_t row = band.first_row + line + i * kLines;
    if (row >= band.end_row) continue;
    const uint8_t* bytes = plain.data + batch * plain.batch_stride + row * plain.row_stride +
                           column * plain.column_stride;
    if (plain.column_stride == 1 && column + kColumns <= plain.columns &&
        is_aligned(bytes, kColumns)) {
      std::memcpy(&result.words[i], __builtin_assume_aligned(bytes, kColumns), kColumns);
      continue;
    }
    for (int c = 0; c < kColumns && column + c < plain.columns; ++c) {
      result.words[i] |= uint32_t{bytes[c * plain.column_stride]} << 8 * c;
    }
  }
  return result;
}

BS_INLINE constexpr int clamp_offset(std::int32_t offset, int64_t rows) {
  return smaller(larger(offset, 0), static_cast<int>(rows));
}

}  // namespace blockscale::scale_tiles
