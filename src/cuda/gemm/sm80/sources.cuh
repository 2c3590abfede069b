// How the general GEMM reads each kind of weight. A source stands for one slab, and has:
//   fetch(index)            this thread's share of a unit, or zeros beyond the edges
//   decode(share, half, a)  half of it, as a bfloat16 A operand
//   quad_column(half)       if not in mma's own order: the first of the half's four columns
//   scale(share, r)         if decode() leaves it out: the block scale of the thread's row r
//   factor()                what else decode() leaves out
#pragma once

#include "core/gemm/slab_e4m3.h"
#include "cuda/device/pairs.cuh"

namespace blockscale::gpu::sm80 {

__device__ __forceinline__ uint2 load_eight_bytes(const uint8_t* bytes) {
  if (is_aligned(bytes, 8)) return *reinterpret_cast<const uint2*>(bytes);
  uint64_t word = 0;
#pragma unroll 1
  for (int i = 7; i >= 0; --i) word = word << 8 | bytes[i];
  return {static_cast<uint32_t>(word), static_cast<uint32_t>(word >> 32)};
}

// From four E4M3 codes for each of the thread's two rows.
__device__ __forceinline__ void widen_quads(uint32_t first, uint32_t second, uint32_t (&a)[4]) {
  BS_UNROLL
  for (int reg = 0; reg < 4; ++reg)
    a[reg] = widen_e4m3_pair(reg % 2 == 0 ? first : second, reg / 2);
}

template <class Unit>
class PackedSource {
 public:
  using View = PackedView;
  static constexpr bool kIsE4m3 = std::is_same_v<Unit, slab::E4m3Unit>;
  static constexpr bool kHasQuads = kIsE4m3;
  static constexpr bool kHasScales = false;
  struct Share {
    uint2 codes;
    uint32_t scales;
  };

  __device__ PackedSource(const View& weight, int slab)
      : count_(static_cast<int>(slab::Layout(weight).units)),
        units_(reinterpret_cast<const Unit*>(weight.bytes) + int64_t{slab} * count_),
        is_extreme_(Unit::Traits::kMayBeExtreme && slab::footer(weight)->is_extreme != 0) {}

  __device__ float factor() const { return kIsE4m3 ? 1 : slab::decode_factor(is_extreme_); }
  static __device__ int quad_column(int half) {
    return slab::e4m3::column_in_unit(threadIdx.x, 4 * half);
  }

  __device__ Share fetch(int index) const {
    if (index >= count_) return {};
    const Unit& unit = units_[index];
    return {reinterpret_cast<const uint2*>(unit.codes)[threadIdx.x], unit.scales[threadIdx.x / 4]};
  }

  __device__ void decode(const Share& share, int half, uint32_t (&a)[4]) const {
    if constexpr (kIsE4m3) {
      uint32_t codes[4];
      slab::e4m3::decode(share.codes.x, share.codes.y, share.scales, true, codes);
      widen_quads(codes[2 * half], codes[2 * half + 1], a);
    } else {
      decode_word(half == 0 ? share.codes.x : share.codes.y,
                  slab::Codec<Unit::Traits::kFormat>::multipliers(share.scales, half), is_extreme_,
                  a);
    }
  }

 private:
  int count_;
  const Unit* units_;
  bool is_extreme_;
};

class Fp4Source {
 public:
  using View = QuantizedView;
  static constexpr bool kHasQuads = false;
  static constexpr bool kHasScales = false;
  struct Share {
    uint8_t codes[2][4];
    uint8_t scales[2][2];
  };

  __device__ Fp4Source(const View& weight, int slab) : weight_(weight), slab_(slab) {}

  __device__ float factor() const { return 1; }

  __device__ Share fetch(int index) const {
    Share share{};
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4;
      const int reg = i % 4;
      const auto [row, column] = slab::locate(slab_, index, threadIdx.x, half, reg);
      if (row >= weight_.rows || column >= weight_.columns) continue;
      share.codes[half][reg] = code_byte(weight_, row, column / 2);
      if (reg < 2)
        share.scales[half][reg] = scale_byte(weight_, row, block_of(weight_.format, column));
    }
    return share;
  }

  __device__ void decode(const Share& share, int half, uint32_t (&a)[4]) const {
    BS_UNROLL
    for (int reg = 0; reg < 4; ++reg) {
      const float scale = block_scale_to_float(weight_.format, share.scales[half][reg % 2]);
      const uint32_t pair = slab::byte_to_pair(share.codes[half][reg]);
      a[reg] = bf16_pair(bits_float(pair << 16) * 0x1p126F * scale,
                         bits_float(pair & 0xFFFF0000) * 0x1p126F * scale);
    }
  }

 private:
  View weight_;
  int slab_;
};

// Rows beyond the weight repeat its last, and are never stored.
class Fp8Source {
 public:
  using View = Fp8View;
  static constexpr bool kHasQuads = true;
  static constexpr bool kHasScales = true;
  struct Share {
    uint2 codes[2];
    uint32_t scales[2];
  };

  __device__ Fp8Source(const View& weight, int slab) : weight_(weight) {
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int64_t row = smaller(slab::locate(slab, 0, threadIdx.x, 0, r).row, weight.rows - 1);
      codes_[r] = weight.codes + row * weight.code_row_stride + quad_column(0);
      scale_rows_[r] = static_cast<int>(scale_row_of(weight, row));
    }
  }

  __device__ float factor() const { return 1; }
  static __device__ int quad_column(int half) { return threadIdx.x % 4 * 8 + half * 4; }

  __device__ Share fetch(int index) const {
    Share share{};
    const int column = index * slab::kUnitK;
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (column + quad_column(0) < weight_.columns)
        share.codes[r] = load_eight_bytes(codes_[r] + column);
      if (column < weight_.columns)
        share.scales[r] = load_scale_bits(weight_, scale_rows_[r], column);
    }
    return share;
  }

  __device__ void decode(const Share& share, int half, uint32_t (&a)[4]) const {
    widen_quads(half == 0 ? share.codes[0].x : share.codes[0].y,
                half == 0 ? share.codes[1].x : share.codes[1].y, a);
  }

  __device__ float scale(const Share& share, int r) const {
    return scale_to_float(weight_.scale_type, share.scales[r]);
  }

 private:
  View weight_;
  const uint8_t* codes_[2];
  int scale_rows_[2];
};

// Likewise.
class Bf16Source {
 public:
  using View = MatrixView;
  static constexpr bool kHasQuads = true;
  static constexpr bool kHasScales = false;
  struct Share {
    uint2 quads[2][2];  // by row and half
  };

  __device__ Bf16Source(const View& weight, int slab) : columns_(static_cast<int>(weight.columns)) {
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int64_t row = smaller(slab::locate(slab, 0, threadIdx.x, 0, r).row, weight.rows - 1);
      rows_[r] = static_cast<const uint16_t*>(weight.data) + row * weight.row_stride;
    }
  }

  __device__ float factor() const { return 1; }
  static __device__ int quad_column(int half) { return threadIdx.x % 4 * 4 + half * 16; }

  __device__ Share fetch(int index) const {
    Share share{};
    BS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int column = index * slab::kUnitK + quad_column(i % 2);
      if (column < columns_) {
        share.quads[i / 2][i % 2] =
            load_eight_bytes(reinterpret_cast<const uint8_t*>(rows_[i / 2] + column));
      }
    }
    return share;
  }

  __device__ void decode(const Share& share, int half, uint32_t (&a)[4]) const {
    BS_UNROLL
    for (int r = 0; r < 2; ++r) a[r] = share.quads[r][half].x, a[r + 2] = share.quads[r][half].y;
  }

 private:
  int columns_;
  const uint16_t* rows_[2];
};

}  // namespace blockscale::gpu::sm80
