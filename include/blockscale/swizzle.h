// One-byte scales in the tiles of 128 x 4 that Blackwell's block-scaled GEMMs read.
#pragma once

#include <cstdint>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

// [batches, rows, columns], with any strides.
template <Access kAccess>
struct BasicScaleBytes {
  Pointer<kAccess, std::uint8_t> data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
  std::int64_t batches = 1;
  std::int64_t batch_stride = 0;
};
using ScaleBytes = BasicScaleBytes<Access::kRead>;
using MutableScaleBytes = BasicScaleBytes<Access::kWrite>;

constexpr ScaleBytes read_only(const MutableScaleBytes& view) {
  return {view.data,          view.rows,    view.columns,     view.row_stride,
          view.column_stride, view.batches, view.batch_stride};
}

// Swizzled scales are contiguous, [batches, swizzled_rows(), swizzled_columns()], padded with
// zeros.
constexpr std::int64_t swizzled_rows(std::int64_t rows, std::int64_t experts = 1) {
  return (rows + 127 * experts) / 128 * 128;
}
constexpr std::int64_t swizzled_columns(std::int64_t columns) { return (columns + 3) / 4 * 4; }

// `out` is aligned to 16 bytes.
void swizzle_scales(const Context& context, const ScaleBytes& scales, std::uint8_t* out);

// Pads and swizzles rows offsets[e] to offsets[e + 1] apart, one expert after the other; an empty
// one takes no room. There is one batch. `offsets` is in the device's memory; its values are
// clamped to the rows that exist, and to their running maximum.
void swizzle_scales(const Context& context, const ScaleBytes& scales, const std::int32_t* offsets,
                    std::int64_t experts, std::uint8_t* out);

// `out` is contiguous.
void unswizzle_scales(const Context& context, const std::uint8_t* swizzled,
                      const MutableScaleBytes& out);

}  // namespace blockscale
