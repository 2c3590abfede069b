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
                   const std::array<Dimension, kRank>& dimensions) {
  static const auto encode_tiled = BS_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  std::array<cuuint64_t, kRank> sizes{};
  std::array<cuuint64_t, kRank> strides{};
  std::array<cuuint32_t, kRank> box{};
  std::array<cuuint32_t, kRank> steps{};
  for (std::size_t i = 0; i < kRank; ++i) {
    sizes[i] = dimensions[i].size;
    strides[i] = dimensions[i].stride_bytes;
    box[i] = dimensions[i].box;
    steps[i] = 1;
  }
  CUtensorMap map;
  check(encode_tiled(&map, type, kRank, const_cast<void*>(data), sizes.data(), &strides[1],
                     box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor");
  return map;
}

}  // namespace

CUtensorMap matrix_map(const MatrixView& matrix, int box_rows) {
  // A single row's stride may be anything, but the driver checks it.
  const int64_t stride = matrix.rows > 1 ? matrix.row_stride : round_up(matrix.columns, 8);
  return encode<2>(
      matrix.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_SWIZZLE_128B,
      {{{matrix.columns, shared_tile::kColumns, 2}, {matrix.rows, box_rows, stride * 2}}});
}

// A box spans at most 256 elements a dimension, so a unit is described as 8-byte words.
CUtensorMap slab_map(const PackedView& weight, int box_slabs, int box_units) {
  const slab::Layout layout(weight.format, weight.rows, weight.columns);
  const int64_t words = layout.unit_bytes / 8;
  return encode<3>(weight.bytes, CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE,
                   {{{words, words, 8},
                     {layout.units, box_units, layout.unit_bytes},
                     {layout.slabs, box_slabs, layout.units * layout.unit_bytes}}});
}

}  // namespace blockscale::gpu
