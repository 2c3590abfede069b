// The packed layout of FP4 weights on GPUs.
//
//   slab     64 rows, which are one warpgroup's A operand; the last one is padded with zeros
//   unit     32 columns of a slab, with their block scales; padded likewise
//   footer   the weight's last 16 bytes, which say whether it is extreme
//   extreme  with scales so far out that decoding takes a slower way
//
// Memory holds Unit[slabs][units], a float32 factor for each padded row, and the Footer. This file
// has the units that decode to bfloat16, where the factor is the global scale; slab_e4m3.h has the
// others.
//
// A unit is two k16 steps of one warpgroup's A operand, which wgmma and mma.sync lay out alike.
// Thread t owns rows 2 * (t / 4) and the next. Tensor cores see those as rows g and g + 8 of a
// warp's 16, so a thread's sums are neighbours in the output. Its word for a step holds the eight
// codes of its four operand registers, in bit positions chosen to make decoding cheap.
#pragma once

#include "blockscale/views.h"
#include "core/access.h"

namespace blockscale::slab {

inline constexpr int kRows = 64;
inline constexpr int kUnitK = 32;
inline constexpr int kThreads = 128;
inline constexpr int kRowPairs = kRows / 2;

template <Format kFormat>
struct Codec;

template <Format kFormat>
struct alignas(16) Unit {
  using Traits = FormatTraits<kFormat>;

  uint32_t codes[kThreads][2];
  typename Codec<kFormat>::ScaleWord scales[kRowPairs];
};

// Sign, exponent and mantissa of a code within a bfloat16, which is then worth code * 2^-126.
inline constexpr uint32_t kCodeBits = 0x81C081C0;

// One word to four registers of bfloat16 pairs: register r is for row r % 2, columns 8 * (r / 2).
// Three registers are shifts of the word. The bits that remain are scattered, and one integer
// multiplication moves them all into place without a carry.
BS_INLINE void spread(uint32_t word, uint32_t (&pairs)[4]) {
  const uint32_t rotated = rotate_left(word, 6);
  pairs[0] = word & kCodeBits;
  pairs[1] = word << 3 & kCodeBits;
  pairs[2] = rotated & kCodeBits;
  pairs[3] = (rotated & 0x001B001B) * 0x1084 & kCodeBits;
}

BS_INLINE uint32_t gather(const uint32_t (&pairs)[4]) {
  const uint32_t rest =
      (pairs[3] >> 7 & 0x00030003) | (pairs[3] >> 12 & 0x00080008) | (pairs[3] >> 2 & 0x00100010);
  return pairs[0] | pairs[1] >> 3 | rotate_left(pairs[2] | rest, 32 - 6);
}

// A checkpoint's byte of two codes as a register of spread(), and back.
BS_INLINE constexpr uint32_t byte_to_pair(uint32_t byte) {
  const uint32_t apart = (byte & 15) | (byte >> 4) << 16;
  return (apart << 6 | apart << 12) & kCodeBits;
}

BS_INLINE constexpr uint8_t pair_to_byte(uint32_t pair) {
  const uint32_t apart = (pair >> 6 & 0x00070007) | (pair >> 12 & 0x00080008);
  return static_cast<uint8_t>(apart | apart >> 12);
}

// A Codec stores a row pair's scales for one unit. multipliers() gives them for one step as a
// bfloat16 pair, the first row's in the low half, such that exactly
//   weight = spread code * multiplier * decode_factor(false).
// No bfloat16 takes 2^-126 to all of E8M0's range. An MXFP4 weight with scales far beyond those of
// real models is therefore extreme, and takes a second multiplication:
//   weight = spread code * kExtremePrescale * multiplier * decode_factor(true).
inline constexpr float kExtremePrescale = 0x1p125F;

BS_INLINE constexpr float decode_factor(bool is_extreme) { return is_extreme ? 1 : 128; }

// Whether this block makes its weight extreme.
BS_INLINE bool is_extreme_block(const QuantizedView& weight, int64_t row, int64_t block) {
  if (!with_format(weight.format, []<class F>(F) { return F::kMayBeExtreme; })) return false;
  const uint8_t byte = scale_byte(weight, row, block);
  return byte >= 9 ? byte > 135 : has_codes(weight, row, block);
}

struct alignas(16) Footer {
  uint32_t is_extreme;
};

// Scales are stored as unsigned E5M3, in which E4M3's subnormals are normal, so one logic
// operation makes a multiplier. A zero or negative scale is applied to the codes instead.
template <>
struct Codec<Format::kNvfp4> {
  using ScaleWord = uint32_t;
  static constexpr uint32_t kScaleBits = 0x0FF00FF0;
  static constexpr uint32_t kExponentBias = (224 - 119) << 3;

  BS_INLINE static uint32_t multipliers(ScaleWord word, int step) {
    return mask_and_set(step == 0 ? word : rotate_left(word, 8), kScaleBits, 0x70007000);
  }

  BS_INLINE static ScaleWord encode(uint8_t byte, int row, int step, bool /*is_extreme*/) {
    const uint32_t scale = magnitude_bits(e4m3_to_float(byte)) >> 20;
    const uint32_t bits = (scale == 0 ? 0 : scale - kExponentBias) << (4 + 16 * row);
    return step == 0 ? bits : rotate_left(bits, 32 - 8);
  }

  BS_INLINE static uint8_t decode(ScaleWord word, int row, int step, bool /*is_extreme*/) {
    const uint32_t stored = multipliers(word, step) >> (4 + 16 * row) & 0xFF;
    return stored == 0 ? 0 : float_to_e4m3(bits_float((stored + kExponentBias) << 20));
  }

  BS_INLINE static constexpr uint32_t adjust_codes(uint32_t codes, uint8_t scale) {
    if ((scale & 0x7F) == 0) return 0;
    return (scale & 0x80) == 0 ? codes : codes ^ 0x88;
  }
};

// Scales are stored as the exponent fields of their multipliers.
template <>
struct Codec<Format::kMxfp4> {
  using ScaleWord = uint16_t;

  BS_INLINE static constexpr int bias(bool is_extreme) { return is_extreme ? 1 : 119; }

  BS_INLINE static constexpr uint32_t multipliers(ScaleWord word, int /*step*/) {
    return (uint32_t{word} << 7 | uint32_t{word} << 15) & 0x7F807F80;
  }

  BS_INLINE static ScaleWord encode(uint8_t byte, int row, int /*step*/, bool is_extreme) {
    return static_cast<ScaleWord>((byte + bias(is_extreme)) << 8 * row);
  }

  BS_INLINE static uint8_t decode(ScaleWord word, int row, int /*step*/, bool is_extreme) {
    return static_cast<uint8_t>((word >> 8 * row) - bias(is_extreme));
  }

  BS_INLINE static constexpr uint32_t adjust_codes(uint32_t codes, uint8_t /*scale*/) {
    return codes;
  }
};

struct alignas(16) E4m3Unit {
  using Traits = FormatTraits<Format::kMxfp4>;

  uint32_t codes[kThreads][2];
  uint8_t scales[kRowPairs];
};

// Calls visit<the type of the weight's units>().
template <class Visit>
void with_unit_type(const PackedView& weight, Visit visit) {
  if (weight.input_format == InputFormat::kFp8) {
    visit.template operator()<E4m3Unit>();
  } else {
    with_format(weight.format, [&]<class F>(F) { visit.template operator()<Unit<F::kFormat>>(); });
  }
}

// Of the units that decode to bfloat16.
BS_INLINE constexpr int64_t unit_bytes_of(Format format) {
  return with_format(format, []<class F>(F) { return int64_t{sizeof(Unit<F::kFormat>)}; });
}

struct Layout {
  int64_t slabs;
  int64_t units;  // in a slab
  int64_t unit_bytes;
  int64_t bytes;  // the same for every input format

  template <Access kAccess>
  BS_INLINE constexpr explicit Layout(const BasicPackedView<kAccess>& weight)
      : slabs(ceil_div(weight.rows, kRows)),
        units(ceil_div(weight.columns, kUnitK)),
        unit_bytes(unit_bytes_of(weight.format)),
        bytes(slabs * larger(units * unit_bytes, units * int64_t{sizeof(E4m3Unit)} + kRows) +
              slabs * kRows * 4 + int64_t{sizeof(Footer)}) {
    if (weight.input_format == InputFormat::kFp8) unit_bytes = sizeof(E4m3Unit);
    // Every expert of a stack should start on a cache line, where that wastes next to nothing.
    if (bytes >= 512 << 10) bytes = round_up(bytes, 256);
  }

  BS_INLINE constexpr int64_t factor_offset() const { return slabs * units * unit_bytes; }
};

struct Position {
  int64_t row;
  int64_t column;
};

// Where the two values of an operand register lie in the weight.
BS_INLINE constexpr Position locate(int64_t slab, int64_t unit, int thread, int step, int reg) {
  return {slab * kRows + (thread / 4 * 2 + reg % 2),
          unit * kUnitK + (step * 16 + reg / 2 * 8 + thread % 4 * 2)};
}

// Writes one thread's share of a unit.
template <Format kFormat>
BS_INLINE void pack_thread(const QuantizedView& weight, int64_t slab, int64_t unit, int thread,
                           bool is_extreme, Unit<kFormat>& out) {
  using C = Codec<kFormat>;
  typename C::ScaleWord scales = 0;
  for (int step = 0; step < 2; ++step) {
    uint32_t pairs[4] = {};
    for (int reg = 0; reg < 4; ++reg) {
      const auto [row, column] = locate(slab, unit, thread, step, reg);
      if (row >= weight.rows || column >= weight.columns) continue;
      const uint8_t scale = scale_byte(weight, row, column / block_size(kFormat));
      pairs[reg] = byte_to_pair(C::adjust_codes(code_byte(weight, row, column / 2), scale));
      scales |= C::encode(scale, reg % 2, step, is_extreme);
    }
    out.codes[thread][step] = gather(pairs);
  }
  if (thread % 4 == 0) out.scales[thread / 4] = scales;
}

template <Format kFormat>
BS_INLINE void unpack_thread(const Unit<kFormat>& packed, int64_t slab, int64_t unit, int thread,
                             bool is_extreme, const MutableQuantizedView& out) {
  for (int step = 0; step < 2; ++step) {
    uint32_t pairs[4] = {};
    spread(packed.codes[thread][step], pairs);
    for (int reg = 0; reg < 4; ++reg) {
      const auto [row, column] = locate(slab, unit, thread, step, reg);
      if (row >= out.rows || column >= out.columns) continue;
      code_byte(out, row, column / 2) = pair_to_byte(pairs[reg]);
      if (column % block_size(kFormat) != 0) continue;
      scale_byte(out, row, column / block_size(kFormat)) =
          Codec<kFormat>::decode(packed.scales[thread / 4], reg % 2, step, is_extreme);
    }
  }
}

template <Access kAccess>
BS_INLINE BasicRowScales<kAccess> row_factors(const BasicPackedView<kAccess>& weight) {
  return {reinterpret_cast<Pointer<kAccess, float>>(weight.bytes + Layout(weight).factor_offset()),
          1};
}

template <Access kAccess>
BS_INLINE Pointer<kAccess, Footer> footer(const BasicPackedView<kAccess>& weight) {
  return reinterpret_cast<Pointer<kAccess, Footer>>(weight.bytes + Layout(weight).bytes) - 1;
}

}  // namespace blockscale::slab
