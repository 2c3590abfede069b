#include "ops/checks.h"

#include "blockscale/pack.h"
#include "core/access.h"

namespace blockscale {
namespace {

const char* format_name(Format format) { return format == Format::kNvfp4 ? "nvfp4" : "mxfp4"; }

Extent grid_extent(const void* data, int64_t element_size, int64_t rows, int64_t row_stride,
                   int64_t columns, int64_t column_stride) {
  if (data == nullptr || rows == 0 || columns == 0) return {};
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  return {begin,
          begin + ((rows - 1) * row_stride + (columns - 1) * column_stride + 1) * element_size};
}

}  // namespace

Extent extent(const MatrixView& view) {
  return grid_extent(view.data, element_bytes(view.dtype), view.rows, view.row_stride, view.columns,
                     1);
}

Extent extent(const PackedView& view, DeviceType device_type) {
  return grid_extent(view.bytes, 1, 1, 0,
                     packed_bytes(device_type, view.format, view.rows, view.columns), 1);
}

bool overlaps(const Extent& extent, const QuantizedView& view) {
  return extent.overlaps(
             grid_extent(view.codes, 1, view.rows, view.code_row_stride, view.columns / 2, 1)) ||
         extent.overlaps(grid_extent(view.scales, 1, view.rows, view.scale_row_stride,
                                     block_of(view.format, view.columns),
                                     view.scale_column_stride)) ||
         extent.overlaps(grid_extent(view.global_scale.data, sizeof(float), view.rows,
                                     view.global_scale.stride, 1, 1));
}

Checks::Checks(const char* operation, const Context& context) : operation_(operation) {
  require(context.threads >= 0, "threads must not be negative, got ", context.threads);
}

void Checks::dimensions(const char* name, int64_t rows, int64_t columns) const {
  require(rows >= 0 && rows <= kMaxDimension && columns >= 0 && columns <= kMaxDimension, name,
          " must have dimensions from 0 to ", kMaxDimension, ", got shape [", rows, ", ", columns,
          "]");
}

void Checks::shape(const char* name, Format format, int64_t rows, int64_t columns) const {
  dimensions(name, rows, columns);
  require(columns % block_size(format) == 0, name, " must have K a multiple of ",
          block_size(format), " for ", format_name(format), ", got shape [", rows, ", ", columns,
          "]");
}

void Checks::has_format(const char* name, Format got, Format format) const {
  require(got == format, name, " must be ", format_name(format), ", got ", format_name(got));
}

void Checks::view(const char* name, const MatrixView& view) const {
  dimensions(name, view.rows, view.columns);
  if (view.rows == 0 || view.columns == 0) return;
  require(view.data != nullptr, name, " has no data");
  require(is_aligned(view.data, element_bytes(view.dtype)), name, " must be aligned to its ",
          element_bytes(view.dtype), "-byte elements, got address ", view.data);
  require(view.row_stride >= 0, name, " must not have a negative stride, got ", view.row_stride);
}

void Checks::view(const char* name, const QuantizedView& view) const {
  shape(name, view.format, view.rows, view.columns);
  require(view.rows == 0 || view.columns == 0 || (view.codes != nullptr && view.scales != nullptr),
          name, " has no codes or no scales");
  require(is_aligned(view.global_scale.data, sizeof(float)), name,
          " must have an aligned global scale, got address ", view.global_scale.data);
  for (const int64_t stride : {view.code_row_stride, view.scale_row_stride,
                               view.scale_column_stride, view.global_scale.stride}) {
    require(stride >= 0, name, " must not have a negative stride, got ", stride);
  }
}

void Checks::view(const char* name, const PackedView& view) const {
  shape(name, view.format, view.rows, view.columns);
  if (view.rows == 0) return;
  require(view.bytes != nullptr, name, " has no data");
  require(is_aligned(view.bytes, 16), name, " must be aligned to 16 bytes, got address ",
          static_cast<const void*>(view.bytes));
}

void Checks::view(const char* name, const MutableMatrixView& view) const {
  this->view(name, read_only(view));
  require(view.rows <= 1 || view.row_stride >= view.columns, name,
          " must not have overlapping rows, got a stride of ", view.row_stride, " for ",
          view.columns, " columns");
}

void Checks::view(const char* name, const MutableQuantizedView& view) const {
  this->view(name, read_only(view));
  if (view.rows == 0 || view.columns == 0) return;
  require(view.rows == 1 || view.code_row_stride >= view.columns / 2, name,
          " must not have overlapping rows, got a stride of ", view.code_row_stride, " for ",
          view.columns / 2, " bytes");
  const int64_t blocks = block_of(view.format, view.columns);
  const int64_t down = view.scale_row_stride;
  const int64_t across = view.scale_column_stride;
  const bool row_major =
      (blocks == 1 || across > 0) && (view.rows == 1 || down > (blocks - 1) * across);
  const bool column_major = down > 0 && across > (view.rows - 1) * down;
  require(row_major || column_major, name, " must not have overlapping scales, got strides [", down,
          ", ", across, "] for shape [", view.rows, ", ", blocks, "]");
}

}  // namespace blockscale
