// How a warp of the streamed GEMM reads its operands: from global memory straight into registers,
// a piece of kPieceK columns at a time. The order of a sum's terms is free, so a lane takes the
// same neighbouring columns of its weight rows and of its tokens. Each side has:
//   fetch(offset, left)  the lane's share of the piece so many columns on, or zeros from `left` on
//   advance(columns)
//   decode(...)          one k16 step of a piece, as mma's operand
//   scales               if kHasScales
//   nans                 for each of the lane's rows or tokens, what its decoder has noted
#pragma once

#include "core/gemm/epilogue.h"
#include "core/gemm/slab_e4m3.h"
#include "core/gemm/tiling.h"
#include "cuda/device/pairs.cuh"
#include "cuda/ptx/sm80.cuh"

namespace blockscale::gpu::sm80 {

inline constexpr int kBands = 2;  // of 16 rows

struct StreamedParams {
  // One x and one weight are set.
  Fp8View fp8_x = {};
  MatrixView plain_x = {};
  Fp8View fp8_weight = {};
  MatrixView plain_weight = {};
  PackedView packed_weight = {};

  int columns;
  int prefetch_columns = 0;  // of a block's first tile
  Steps x_steps;
  Steps weight_steps;
  Groups groups;
  Tiling tiling;
  Epilogue epilogue;
};

__device__ __forceinline__ int quad() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int quarter() { return threadIdx.x % 4; }

__device__ __forceinline__ uint32_t word_of(const uint4& four, int i) {
  return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w;
}

// Rows beyond the weight repeat its last, and are never stored.
__device__ __forceinline__ int64_t plain_row(const StreamedParams& params, const Work& work,
                                             int i) {
  return smaller(work.row + 8 * i + quad(), static_cast<int>(params.epilogue.out.columns) - 1);
}

// A word of E4M3 codes as two pairs: float16 that is 2^8 too small, or bfloat16. NaN becomes 480,
// and is noted apart, which takes half the instructions.
template <bool kToFp16>
__device__ __forceinline__ uint2 widen_word(uint32_t word, uint32_t& nans) {
  nans |= nan_marks(word);
  const uint2 apart = {signed_bytes<0, 1>(word), signed_bytes<2, 3>(word)};
  if (kToFp16) return {apart.x << 7 & 0xBF80BF80, apart.y << 7 & 0xBF80BF80};
  return {widen_signed_e4m3(apart.x), widen_signed_e4m3(apart.y)};
}

// One row's block scales. Lanes take different rows, and hand each other what they need.
class LaneScales {
 public:
  __device__ LaneScales(const Fp8View& view, const Steps& steps, int group, int64_t row, int column)
      : view_(view),
        at_(static_cast<const char*>(view.scales) +
            (group * steps.scales + scale_index(view, scale_row_of(view, row), column)) *
                scale_bytes(view)) {}

  __device__ void fetch(bool exists) {
    const bool is_float = view_.scale_type == ScaleType::kFloat32;
    bits_ = 0;
    load_word_if(exists && is_float, at_, bits_);
    load_byte_if(exists && !is_float, at_, bits_);
  }

  // By whole blocks.
  __device__ void advance(int columns) {
    at_ += (columns >> column_shift(view_)) * view_.scale_column_stride * scale_bytes(view_);
  }

  __device__ float value() const { return scale_to_float(view_.scale_type, bits_); }

 private:
  const Fp8View& view_;
  const char* at_;
  uint32_t bits_ = 0;
};

// Unpacked weights. A piece is 64 bytes of each row, and a lane has rows l / 4 + 8 i.
template <class Element>
class UnpackedRows {
 public:
  static constexpr int kPieceK = 64 / sizeof(Element);
  struct Piece {
    uint4 rows[2 * kBands];
  };

  // `first` is the column in the weight's first row.
  __device__ UnpackedRows(const StreamedParams& params, const Work& work, const Element* first,
                          int64_t row_stride) {
    BS_UNROLL
    for (int i = 0; i < 2 * kBands; ++i)
      rows_[i] = first + plain_row(params, work, i) * row_stride + own_column();
  }

  static __device__ int row_in_band(int quad, int r) { return quad + 8 * r; }

  __device__ void prefetch() const {
    BS_UNROLL
    for (const Element* row : rows_) prefetch_to_l2(row - own_column());
  }

  __device__ Piece fetch(int offset, int left) const {
    Piece piece;
    BS_UNROLL
    for (int i = 0; i < 2 * kBands; ++i)
      piece.rows[i] = stream_or_zero(offset + own_column() < left, rows_[i] + offset);
    return piece;
  }

  __device__ void advance(int columns) {
    BS_UNROLL
    for (const Element*& row : rows_) row += columns;
  }

 private:
  static __device__ int own_column() { return kPieceK / 4 * quarter(); }

  const Element* rows_[2 * kBands];
};

// Lane l has the scales of row l / 4 + 8 (l % 4).
template <bool kToFp16>
struct Fp8Rows : UnpackedRows<uint8_t> {
  static constexpr bool kHasScales = true;
  static constexpr float kFactor = kToFp16 ? 256 : 1;

  __device__ Fp8Rows(const StreamedParams& params, const Work& work, int column)
      : UnpackedRows(params, work,
                     params.fp8_weight.codes + work.group * params.weight_steps.data + column,
                     params.fp8_weight.code_row_stride),
        scales(params.fp8_weight, params.weight_steps, work.group,
               plain_row(params, work, quarter()), column) {}

  __device__ void decode(const Piece& piece, int band, int step, uint32_t (&a)[4]) {
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const uint2 pairs =
          widen_word<kToFp16>(word_of(piece.rows[2 * band + r], step), nans[2 * band + r]);
      a[r] = pairs.x, a[r + 2] = pairs.y;
    }
  }

  LaneScales scales;
  uint32_t nans[2 * kBands] = {};
};

struct PlainRows : UnpackedRows<uint16_t> {
  static constexpr bool kHasScales = false;
  static constexpr float kFactor = 1;

  __device__ PlainRows(const StreamedParams& params, const Work& work, int column)
      : UnpackedRows(params, work,
                     static_cast<const uint16_t*>(params.plain_weight.data) +
                         work.group * params.weight_steps.data + column,
                     params.plain_weight.row_stride) {}

  __device__ void decode(const Piece& piece, int band, int step, uint32_t (&a)[4]) const {
    BS_UNROLL
    for (int reg = 0; reg < 4; ++reg)
      a[reg] = word_of(piece.rows[2 * band + reg % 2], 2 * step + reg / 2);
  }
};

// The high byte of a float16 holds every value of these units, so no weight is extreme here.
class PackedRows {
 public:
  static constexpr int kPieceK = 2 * slab::kUnitK;
  static constexpr bool kHasScales = false;
  static constexpr float kFactor = 1;
  struct Piece {
    uint2 codes[2][kBands];
    uint32_t levels[2][kBands];
  };

  __device__ PackedRows(const StreamedParams& params, const Work& work, int column) {
    const int thread = work.row % slab::kRows * 2 + threadIdx.x % 32;
    const Unit& unit = reinterpret_cast<const Unit*>(
        params.packed_weight.bytes +
        work.group * params.weight_steps
                         .data)[int64_t{work.row / slab::kRows} * (params.columns / slab::kUnitK) +
                                column / slab::kUnitK];
    codes_ = reinterpret_cast<const uint8_t*>(unit.codes[thread]);
    levels_ = &unit.scales[thread / 4];
  }

  static __device__ int row_in_band(int quad, int r) { return 2 * quad + r; }

  __device__ void prefetch() const { prefetch_to_l2(codes_); }

  __device__ Piece fetch(int offset, int left) const {
    Piece piece = {};
    BS_UNROLL
    for (int u = 0; u < 2; ++u) {
      const int byte = bytes_of(offset + u * slab::kUnitK);
      const bool exists = offset + u * slab::kUnitK < left;
      BS_UNROLL
      for (int band = 0; band < kBands; ++band) {
        piece.codes[u][band] =
            stream_pair_or_zero(exists, codes_ + byte + 32 * sizeof(uint2) * band);
        load_byte_if(exists, levels_ + byte + 8 * band, piece.levels[u][band]);
      }
    }
    return piece;
  }

  __device__ void advance(int columns) {
    codes_ += bytes_of(columns), levels_ += bytes_of(columns);
  }

  __device__ void decode(const Piece& piece, int band, int step, uint32_t (&a)[4]) const {
    const uint2 codes = piece.codes[step / 2][band];
    const uint32_t levels = piece.levels[step / 2][band];
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const uint32_t bytes = slab::e4m3::high_bytes(r == 0 ? codes.x : codes.y,
                                                    r == 0 ? levels & 15 : levels >> 4, step % 2);
      a[r] = __byte_perm(bytes, 0, 0x1404);
      a[r + 2] = __byte_perm(bytes, 0, 0x3424);
    }
  }

 private:
  using Unit = slab::E4m3Unit;
  static __device__ int bytes_of(int columns) { return columns / slab::kUnitK * int{sizeof(Unit)}; }

  const uint8_t* codes_;
  const uint8_t* levels_;
};

// A lane has 16 neighbouring columns of a piece, or with kIsSpread four of each 16. Lane l has the
// scales of token l.
template <int kOctets, bool kIsSpread>
class Fp8Tokens {
 public:
  static constexpr bool kHasScales = true;
  static constexpr float kFactor = 256;
  struct Piece {
    uint4 tokens[kOctets];
  };

  __device__ Fp8Tokens(const StreamedParams& params, const Work& work, int column)
      : scales(params.fp8_x, params.x_steps, work.group,
               work.token + smaller<int>(threadIdx.x % 32, work.tokens - 1), column),
        tokens_(work.tokens - quad()) {
    const Fp8View& x = params.fp8_x;
    const uint8_t* first = x.codes + work.group * params.x_steps.data + column;
    BS_UNROLL
    for (int j = 0; j < kOctets; ++j)
      codes_[j] = first + (work.token + 8 * j + quad()) * x.code_row_stride +
                  (kIsSpread ? 4 : 16) * quarter();
  }

  __device__ Piece fetch(int offset, int left) const {
    Piece piece;
    BS_UNROLL
    for (int j = 0; j < kOctets; ++j) {
      const int mine = 8 * j < tokens_ ? left - offset : 0;
      const auto word = [&](int byte) {
        uint32_t codes = 0;
        load_word_if(byte / 32 * 32 < mine, codes_[j] + offset + byte, codes);
        return codes;
      };
      piece.tokens[j] = kIsSpread ? uint4{word(0), word(16), word(32), word(48)}
                                  : load_or_zero(16 * quarter() < mine, codes_[j] + offset);
    }
    return piece;
  }

  __device__ void advance(int columns) {
    BS_UNROLL
    for (const uint8_t*& codes : codes_) codes += columns;
  }

  __device__ uint2 decode(const Piece& piece, int j, int step) {
    return widen_word<true>(word_of(piece.tokens[j], step), nans[j]);
  }

  LaneScales scales;
  uint32_t nans[kOctets] = {};

 private:
  int tokens_;
  const uint8_t* codes_[kOctets];
};

template <int kOctets, int kPieceK>
class PlainTokens {
 public:
  static constexpr bool kHasScales = false;
  static constexpr float kFactor = 1;
  struct Piece {
    uint4 tokens[kOctets][kPieceK / 32];
  };

  __device__ PlainTokens(const StreamedParams& params, const Work& work, int column)
      : tokens_(work.tokens - quad()) {
    const MatrixView& x = params.plain_x;
    const uint16_t* first =
        static_cast<const uint16_t*>(x.data) + work.group * params.x_steps.data + column;
    BS_UNROLL
    for (int j = 0; j < kOctets; ++j)
      values_[j] = first + (work.token + 8 * j + quad()) * x.row_stride + kPieceK / 4 * quarter();
  }

  __device__ Piece fetch(int offset, int left) const {
    Piece piece;
    BS_UNROLL
    for (int j = 0; j < kOctets; ++j) {
      const bool exists = 8 * j < tokens_ && offset + kPieceK / 4 * quarter() < left;
      BS_UNROLL
      for (int i = 0; i < kPieceK / 32; ++i)
        piece.tokens[j][i] = load_or_zero(exists, values_[j] + offset + 8 * i);
    }
    return piece;
  }

  __device__ void advance(int columns) {
    BS_UNROLL
    for (const uint16_t*& values : values_) values += columns;
  }

  __device__ uint2 decode(const Piece& piece, int j, int step) const {
    const uint4& four = piece.tokens[j][step / 2];
    return {word_of(four, step % 2 * 2), word_of(four, step % 2 * 2 + 1)};
  }

 private:
  int tokens_;
  const uint16_t* values_[kOctets];
};

}  // namespace blockscale::gpu::sm80
