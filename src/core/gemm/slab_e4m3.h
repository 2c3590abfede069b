// The units of slab_layout.h that decode MXFP4 to E4M3.
//
// A unit is one k32 step of a warpgroup's A operand. Thread t has a word for row 2 * (t / 4) and
// one for the next. Each holds the codes of columns 4 * (t % 4) to + 3, and of those 16 further on.
//
// A block's scale is a nibble, its level: the E4M3 number is code * 2^(level - 8). A row's largest
// scale has level 14, and the row's factor makes up for that. The byte of that scale follows the
// factors, for unpacking. Levels below 3 need subnormals, which cost more, and make a weight
// extreme.
#pragma once

#include "core/gemm/packable.h"
#include "core/gemm/slab_layout.h"

namespace blockscale::slab::e4m3 {

inline constexpr int kLowestNormalLevel = 3;

BS_INLINE bool is_extreme_row(const RowRange& range) {
  return range.top - range.bottom > kLargestE4m3Span - kLowestNormalLevel;
}

template <Access kAccess>
BS_INLINE Pointer<kAccess, uint8_t> top_bytes(const BasicPackedView<kAccess>& weight) {
  const Layout layout(weight);
  return weight.bytes + layout.factor_offset() + layout.slabs * kRows * 4;
}

// The eight magnitudes at one level, as E4M3 bytes.
struct Table {
  uint32_t low;
  uint32_t high;
};

BS_INLINE Table make_table(uint32_t level, bool is_extreme) {
  const uint32_t high = 0x0C080400 + level * 0x08080808;
  const uint32_t low = 0xFBF7F000 + level * 0x08080800;  // 0x14100800 at level 3
  if (!is_extreme) return {low, high};
  return {level < kLowestNormalLevel ? 0x03020100U << level : low, larger(high, 0x0C080604U)};
}

// Nibble i of a word has code i's magnitude. Its sign lies where the decoded byte wants it, or for
// the last four codes, four bits lower.
BS_INLINE constexpr int sign_bit(int i) { return i % 4 * 8 + (i < 4 ? 7 : 3); }

BS_INLINE constexpr int column_in_unit(int thread, int i) {
  return i / 4 * 16 + thread % 4 * 4 + i % 4;
}

// A thread's two words and their levels to its operand: register r is for row r % 2.
BS_INLINE void decode(uint32_t first, uint32_t second, uint32_t levels, bool is_extreme,
                      uint32_t (&a)[4]) {
  BS_UNROLL
  for (int r = 0; r < 2; ++r) {
    const uint32_t word = r == 0 ? first : second;
    const Table table = make_table(r == 0 ? levels & 15 : levels >> 4, is_extreme);
    const uint32_t magnitudes = word & 0x77777777;
    a[r] = mask_and_set(word, 0x80808080, pick_bytes(table.low, table.high, magnitudes));
    a[r + 2] =
        mask_and_set(word * 16, 0x80808080, pick_bytes(table.low, table.high, magnitudes >> 16));
  }
}

// The first or the last four codes of one word, as the high bytes of float16 values.
BS_INLINE uint32_t high_bytes(uint32_t word, uint32_t level, int half) {
  const uint32_t magnitudes = word & 0x77777777;
  return mask_and_set(half == 0 ? word : word * 16, 0x80808080,
                      pick_bytes(0x1E1C1800 + level * 0x04040400, 0x26242220 + level * 0x04040404,
                                 magnitudes >> 16 * half));
}

// Writes one thread's share of a unit. `tops` is filled already.
BS_INLINE void pack_thread(const QuantizedView& weight, const uint8_t* tops, int64_t slab,
                           int64_t unit, int thread, E4m3Unit& out) {
  uint32_t levels = 0;
  for (int r = 0; r < 2; ++r) {
    const int64_t row = locate(slab, unit, thread, 0, r).row;
    uint32_t word = 0;
    if (row < weight.rows) {
      for (int i = 0; i < 8; ++i) {
        const int64_t column = unit * kUnitK + column_in_unit(thread, i);
        const uint32_t code = code_byte(weight, row, column / 2) >> i % 2 * 4;
        word |= (code & 7) << 4 * i | (code >> 3 & 1) << sign_bit(i);
      }
      // Only a block of zeros can lie outside the levels, and every table decodes those.
      const int level = scale_byte(weight, row, unit) - tops[row] + kLargestE4m3Span;
      levels |= smaller(larger(level, 0), kLargestE4m3Span) << 4 * r;
    }
    out.codes[thread][r] = word;
  }
  if (thread % 4 == 0) out.scales[thread / 4] = static_cast<uint8_t>(levels);
}

BS_INLINE void unpack_thread(const E4m3Unit& packed, const uint8_t* tops, int64_t slab,
                             int64_t unit, int thread, const MutableQuantizedView& out) {
  for (int r = 0; r < 2; ++r) {
    const int64_t row = locate(slab, unit, thread, 0, r).row;
    if (row >= out.rows) continue;
    const uint32_t word = packed.codes[thread][r];
    const auto code = [&](int i) { return (word >> 4 * i & 7) | (word >> sign_bit(i) & 1) << 3; };
    for (int i = 0; i < 8; i += 2) {
      code_byte(out, row, (unit * kUnitK + column_in_unit(thread, i)) / 2) =
          static_cast<uint8_t>(code(i) | code(i + 1) << 4);
    }
    if (thread % 4 != 0) continue;
    const int level = packed.scales[thread / 4] >> 4 * r & 15;
    scale_byte(out, row, unit) = static_cast<uint8_t>(tops[row] + level - kLargestE4m3Span);
  }
}

}  // namespace blockscale::slab::e4m3
