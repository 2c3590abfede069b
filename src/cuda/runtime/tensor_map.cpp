#include "cuda/runtime/tensor_map.h"

#include <array>

#include "core/shared_tile.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {
namespace {

struct Dimension {
  int64_t size;
  int64_t box;
  int64_t stride_bytes;
};

// The innermost dimension comes first.
template <std::size_t kRank>
CUtensorMap encode(const void* data, CUtensorMapDataType type, CUtensorMapSwizzle swizzle,
                   Fetch fetch, const std::array<Dimension, kRank>& dimensions) {
  static const auto encode_tiled = BS_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  std::array<cuuint64_t, kRank> sizes{};
  std::array<cuuint64_t, kRank> strides{};
  std::array<cuuint32_t, kRank> box{};
  std::array<cuuint32_t, kRank> steps{};
  for (std::size_t i = 0; i < kRank; ++i) {
    sizes[i] = dimensions[i].size;
    // With a size of 1 the stride may be anything, but the driver checks it.
    strides[i] = dimensions[i].size > 1 ? dimensions[i].stride_bytes : 16;
    box[i] = dimensions[i].box;
    steps[i] = 1;
  }
  CUtensorMap map;
  check(encode_tiled(&map, type, kRank, const_cast<void*>(data), sizes.data(), &strides[1],
                     box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                     fetch == Fetch::kTwoLines ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                               : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor");
  return map;
}

std::array<Dimension, 4> row_pair_dimensions(const ByteStack& matrix, bool is_halves) {
  const int64_t pairs = matrix.rows / 2;
  const int64_t pair_stride = (is_halves ? 1 : 2) * matrix.row_stride;
  return {{{matrix.columns, shared_tile::kRowBytes, 1},
           {8, 8, pair_stride},
           {2, 2, (is_halves ? pairs : 1) * matrix.row_stride},
           {pairs / 8, slab::kRowPairs / 8, 8 * pair_stride}}};
}

}  // namespace

ByteStack::ByteStack(const MatrixView& first, int64_t count, int64_t element_step)
    : data(first.data),
      element_bytes(blockscale::element_bytes(first.dtype)),
      rows(first.rows),
      columns(first.columns),
      row_stride(first.row_stride * element_bytes),
      matrices(element_step == 0 ? 1 : count),
      step(element_step * element_bytes) {}

ByteStack::ByteStack(const Fp8View& first, int64_t count, int64_t element_step)
    : data(first.codes),
      element_bytes(1),
      rows(first.rows),
      columns(first.columns),
      row_stride(first.code_row_stride),
      matrices(element_step == 0 ? 1 : count),
      step(element_step) {}

bool ByteStack::suits_tma() const {
  const auto suits = [&](int64_t size, int64_t stride) {
    return size == 1 ||
           (stride % 16 == 0 && stride >= columns * element_bytes && stride < int64_t{1} << 39);
  };
  return element_bytes <= 2 && is_aligned(data, 16) && suits(rows, row_stride) &&
         suits(matrices, step);
}

CUtensorMap matrix_map(const ByteStack& stack, int box_rows, Fetch fetch, bool is_half_wide) {
  const int box_bytes = shared_tile::kRowBytes / (is_half_wide ? 2 : 1);
  return encode<3>(
      stack.data,
      stack.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8,
      is_half_wide ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B, fetch,
      {{{stack.columns, box_bytes / stack.element_bytes, stack.element_bytes},
        {stack.rows, box_rows, stack.row_stride},
        {stack.matrices, 1, stack.step}}});
}

CUtensorMap plain_map(const ByteStack& stack, int box_rows) {
  const int64_t bytes = stack.columns * stack.element_bytes;
  return encode<3>(stack.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_NONE,
                   Fetch::kTwoLines,
                   {{{bytes, bytes, 1},
                     {stack.rows, box_rows, stack.row_stride},
                     {stack.matrices, 1, stack.step}}});
}

CUtensorMap row_octet_map(const void* data, int64_t rows, int64_t row_bytes, int box_rows,
                          int box_bytes) {
  constexpr int kPiece = shared_tile::kRowBytes;
  return encode<4>(data, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_128B,
                   Fetch::kTwoLines,
                   {{{kPiece, kPiece, 1},
                     {rows, 8, row_bytes},
                     {row_bytes / kPiece, box_bytes / kPiece, kPiece},
                     {box_rows / 8, box_rows / 8, 8 * row_bytes}}});
}

CUtensorMap row_pair_map(const ByteStack& matrix, bool is_halves) {
  return encode(matrix.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_128B,
                Fetch::kTwoLines, row_pair_dimensions(matrix, is_halves));
}

CUtensorMap row_pair_stack_map(const ByteStack& stack, bool is_halves) {
  const auto [columns, pairs, parts, octets] = row_pair_dimensions(stack, is_halves);
  return encode<5>(stack.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_SWIZZLE_128B,
                   Fetch::kTwoLines,
                   {{columns, pairs, parts, octets, {stack.matrices, 1, stack.step}}});
}

// A box spans at most 256 elements a dimension, so a unit is described as 8-byte words.
CUtensorMap slab_map(const PackedView& first, int64_t count, int64_t step, int box_slabs,
                     int box_units) {
  const slab::Layout layout(first);
  const int64_t words = layout.unit_bytes / 8;
  return encode<4>(first.bytes, CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE,
                   Fetch::kTwoLines,
                   {{{words, words, 8},
                     {layout.units, box_units, layout.unit_bytes},
                     {layout.slabs, box_slabs, layout.units * layout.unit_bytes},
                     {step == 0 ? 1 : count, 1, step}}});
}

}  // namespace blockscale::gpu
