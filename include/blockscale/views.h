// Non-owning views of matrices in host or device memory. Strides count elements.
#pragma once

#include <cstdint>
#include <type_traits>

namespace blockscale {

enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32 };

// The 4-bit formats. FP8 has a view of its own.
enum class Format : std::uint8_t {
  kNvfp4,  // E2M1 codes, an E4M3 scale for each 16
  kMxfp4,  // E2M1 codes, an E8M0 scale for each 32
};
inline constexpr int kFormatCount = 2;

constexpr int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// How many consecutive values of a row share one scale.
constexpr int block_size(Format format) {
  switch (format) {
    case Format::kNvfp4:
      return 16;
    case Format::kMxfp4:
      return 32;
  }
  return 0;
}
static_assert(block_size(Format{kFormatCount}) == 0, "kFormatCount must count every format");

// No dimension of any view may be larger.
inline constexpr std::int64_t kMaxDimension = std::int64_t{1} << 30;

enum class Access : std::uint8_t { kRead, kWrite };

template <Access kAccess, class T>
using Pointer = std::conditional_t<kAccess == Access::kRead, const T*, T*>;

// A float matrix whose rows are contiguous.
template <Access kAccess>
struct BasicMatrixView {
  Pointer<kAccess, void> data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
};
using MatrixView = BasicMatrixView<Access::kRead>;
using MutableMatrixView = BasicMatrixView<Access::kWrite>;

// A float32 multiplier for each row. A stride of 0 gives all rows the same one; no data means 1.
template <Access kAccess>
struct BasicRowScales {
  Pointer<kAccess, float> data = nullptr;
  std::int64_t stride = 0;
};
using RowScales = BasicRowScales<Access::kRead>;

// A quantized matrix as checkpoints store it. A value is code * block scale * global scale.
template <Access kAccess>
struct BasicQuantizedView {
  Format format = Format::kNvfp4;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Pointer<kAccess, std::uint8_t> codes = nullptr;  // two a byte, the low nibble first
  std::int64_t code_row_stride = 0;                // in bytes
  Pointer<kAccess, std::uint8_t> scales = nullptr;
  std::int64_t scale_row_stride = 0;
  std::int64_t scale_column_stride = 1;
  BasicRowScales<kAccess> global_scale = {};
};
using QuantizedView = BasicQuantizedView<Access::kRead>;
using MutableQuantizedView = BasicQuantizedView<Access::kWrite>;

enum class ScaleType : std::uint8_t { kFloat32, kE8m0 };

// E4M3 codes with a scale for each block. Blocks at the edges may be partial.
template <Access kAccess>
struct BasicFp8View {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Pointer<kAccess, std::uint8_t> codes = nullptr;
  std::int64_t code_row_stride = 0;
  Pointer<kAccess, void> scales = nullptr;
  std::int64_t scale_row_stride = 0;
  std::int64_t scale_column_stride = 1;
  ScaleType scale_type = ScaleType::kFloat32;
  int block_rows = 1;       // 1, or block_columns
  int block_columns = 128;  // 128 or 32
  // The rows are this many matrices of one height, each with its own rows of blocks.
  std::int64_t matrices = 1;
  BasicRowScales<kAccess> global_scale = {};
};
using Fp8View = BasicFp8View<Access::kRead>;
using MutableFp8View = BasicFp8View<Access::kWrite>;

// What a float x becomes before it is multiplied.
enum class InputFormat : std::uint8_t { kBf16, kFp8 };

// A weight that pack() has arranged for one type of device: packed_bytes() bytes, aligned to 16.
// The arrangement is private to a release.
template <Access kAccess>
struct BasicPackedView {
  Format format = Format::kNvfp4;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Pointer<kAccess, std::uint8_t> bytes = nullptr;
  InputFormat input_format = InputFormat::kBf16;  // that it is arranged for
};
using PackedView = BasicPackedView<Access::kRead>;
using MutablePackedView = BasicPackedView<Access::kWrite>;

// How far apart the matrices of a stack lie, in the units of their view's own strides.
struct Steps {
  std::int64_t data = 0;  // floats, codes or packed bytes
  std::int64_t scales = 0;
  std::int64_t global_scale = 0;
};

constexpr MatrixView read_only(const MutableMatrixView& view) {
  return {view.data, view.dtype, view.rows, view.columns, view.row_stride};
}

constexpr QuantizedView read_only(const MutableQuantizedView& view) {
  return {view.format,
          view.rows,
          view.columns,
          view.codes,
          view.code_row_stride,
          view.scales,
          view.scale_row_stride,
          view.scale_column_stride,
          {view.global_scale.data, view.global_scale.stride}};
}

constexpr Fp8View read_only(const MutableFp8View& view) {
  return {view.rows,
          view.columns,
          view.codes,
          view.code_row_stride,
          view.scales,
          view.scale_row_stride,
          view.scale_column_stride,
          view.scale_type,
          view.block_rows,
          view.block_columns,
          view.matrices,
          {view.global_scale.data, view.global_scale.stride}};
}

constexpr PackedView read_only(const MutablePackedView& view) {
  return {view.format, view.rows, view.columns, view.bytes, view.input_format};
}

}  // namespace blockscale
