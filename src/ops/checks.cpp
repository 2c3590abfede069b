#include "ops/checks.h"

#include "blockscale/pack.h"
#include "core/access.h"

namespace blockscale {
namespace {

template <class View>
bool parts_overlap(const Extent& extent, const View& view, const Stacking& stacking,
                   int64_t row_bytes, Shape scales, int scale_size) {
  const auto [count, steps] = stacking;
  return extent.overlaps(grid_extent(
             view.codes, 1,
             {{count, steps.data}, {view.rows, view.code_row_stride}, {row_bytes, 1}})) ||
         extent.overlaps(grid_extent(view.scales, scale_size,
                                     {{count, steps.scales},
                                      {scales.rows, view.scale_row_stride},
                                      {scales.columns, view.scale_column_stride}})) ||
         extent.overlaps(
             grid_extent(view.global_scale.data, sizeof(float),
                         {{count, steps.global_scale}, {view.rows, view.global_scale.stride}}));
}

Shape scale_shape(const Fp8View& view) {
  return {view.matrices * scale_rows_per_matrix(view), ceil_div(view.columns, view.block_columns)};
}

}  // namespace

Extent grid_extent(const void* data, int64_t element_size, std::initializer_list<Axis> axes) {
  int64_t elements = 1;
  for (const Axis& axis : axes) {
    if (data == nullptr || axis.size == 0) return {};
    elements += (axis.size - 1) * axis.stride;
  }
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  return {begin, begin + elements * element_size};
}

Extent extent(const void* data, int64_t count, int64_t element_size) {
  return grid_extent(data, element_size, {{count, 1}});
}

Extent extent(const MatrixView& view, const Stacking& stacking) {
  return grid_extent(
      view.data, element_bytes(view.dtype),
      {{stacking.count, stacking.steps.data}, {view.rows, view.row_stride}, {view.columns, 1}});
}

Extent extent(const PackedView& view, DeviceType device_type, const Stacking& stacking) {
  return grid_extent(view.bytes, 1,
                     {{stacking.count, stacking.steps.data},
                      {packed_bytes(device_type, view.format, view.rows, view.columns), 1}});
}

Extent extent(const IdView& view, Shape shape) {
  return grid_extent(view.data, id_bytes(view.type),
                     {{shape.rows, view.row_stride}, {shape.columns, 1}});
}

bool overlaps(const Extent& extent, const QuantizedView& view, const Stacking& stacking) {
  return parts_overlap(extent, view, stacking, view.columns / 2,
                       {view.rows, block_of(view.format, view.columns)}, 1);
}

bool overlaps(const Extent& extent, const Fp8View& view, const Stacking& stacking) {
  return parts_overlap(extent, view, stacking, view.columns, scale_shape(view), scale_bytes(view));
}

Checks::Checks(const char* operation, const Context& context) : operation_(operation) {
  require(context.threads >= 0, "threads must not be negative, got ", context.threads);
}

void Checks::memory(const char* name, const void* data, int64_t count, int alignment) const {
  if (count == 0) return;
  require(data != nullptr, name, " has no data");
  require(is_aligned(data, alignment), name, " must be aligned to ", alignment,
          " bytes, got address ", data);
}

void Checks::dimensions(const char* name, int64_t rows, int64_t columns) const {
  require(rows >= 0 && rows <= kMaxDimension && columns >= 0 && columns <= kMaxDimension, name,
          " must have dimensions from 0 to ", kMaxDimension, ", got shape [", rows, ", ", columns,
          "]");
}

void Checks::shape(const char* name, Format format, int64_t rows, int64_t columns) const {
  require(block_size(format) > 0, name, " must have a format that exists, got number ",
          static_cast<int>(format));
  dimensions(name, rows, columns);
  require(columns % block_size(format) == 0, name, " must have K a multiple of ",
          block_size(format), " for ", format_name(format), ", got shape [", rows, ", ", columns,
          "]");
}

void Checks::has_format(const char* name, Format got, Format format) const {
  require(got == format, name, " must be ", format_name(format), ", got ", format_name(got));
}

void Checks::packed_for(const char* name, Format format, InputFormat input_format) const {
  const bool packs_for_fp8 = with_format(format, []<class F>(F) { return F::kPacksForFp8; });
  require(input_format != InputFormat::kFp8 || packs_for_fp8, name,
          " must be mxfp4 for input_format 'fp8', since E4M3 cannot hold the products of another "
          "format's codes and scales, got ",
          format_name(format));
}

void Checks::view(const char* name, const MatrixView& view) const {
  dimensions(name, view.rows, view.columns);
  memory(name, view.data, view.rows * view.columns, element_bytes(view.dtype));
  require(view.row_stride >= 0, name, " must not have a negative stride, got ", view.row_stride);
}

template <class View>
void Checks::codes_and_scales(const char* name, const View& view, int scale_alignment) const {
  memory(name, view.codes, view.rows * view.columns, 1);
  memory(name, view.scales, view.rows * view.columns, scale_alignment);
  require(is_aligned(view.global_scale.data, sizeof(float)), name,
          " must have an aligned global scale, got address ", view.global_scale.data);
  for (const int64_t stride : {view.code_row_stride, view.scale_row_stride,
                               view.scale_column_stride, view.global_scale.stride}) {
    require(stride >= 0, name, " must not have a negative stride, got ", stride);
  }
}

void Checks::view(const char* name, const QuantizedView& view) const {
  shape(name, view.format, view.rows, view.columns);
  codes_and_scales(name, view, 1);
}

void Checks::view(const char* name, const Fp8View& view) const {
  dimensions(name, view.rows, view.columns);
  require((view.block_columns == 128 || view.block_columns == 32) &&
              (view.block_rows == 1 || view.block_rows == view.block_columns),
          name, " must have blocks of 1 x 128, 128 x 128, 1 x 32 or 32 x 32, got ", view.block_rows,
          " x ", view.block_columns);
  require(view.matrices > 0 && view.rows % view.matrices == 0, name,
          " must have matrices of one height, got ", view.matrices, " in ", view.rows, " rows");
  codes_and_scales(name, view, scale_bytes(view));
}

void Checks::view(const char* name, const PackedView& view) const {
  shape(name, view.format, view.rows, view.columns);
  packed_for(name, view.format, view.input_format);
  memory(name, view.bytes, view.rows, 16);
}

void Checks::view(const char* name, const IdView& view, Shape shape) const {
  memory(name, view.data, shape.rows * shape.columns, id_bytes(view.type));
  require(view.row_stride >= 0, name, " must not have a negative stride, got ", view.row_stride);
}

void Checks::output_stack(const char* name, const MutableMatrixView& first, int64_t count,
                          int64_t step) const {
  if (count > 0) view(name, first);
  if (count <= 1 || first.rows * first.columns == 0) return;
  require(step >= (first.rows - 1) * first.row_stride + first.columns ||
              (step >= first.columns && first.row_stride >= (count - 1) * step + first.columns),
          name, " must not have overlapping groups, got a step of ", step, " and a row stride of ",
          first.row_stride, " for ", first.columns, " columns");
}

void Checks::view(const char* name, const MutableMatrixView& view) const {
  this->view(name, read_only(view));
  require(view.rows <= 1 || view.row_stride >= view.columns, name,
          " must not have overlapping rows, got a stride of ", view.row_stride, " for ",
          view.columns, " columns");
}

template <class View>
void Checks::distinct_places(const char* name, const View& view, int64_t row_bytes,
                             Shape scales) const {
  if (view.rows == 0 || view.columns == 0) return;
  require(view.rows == 1 || view.code_row_stride >= row_bytes, name,
          " must not have overlapping rows, got a stride of ", view.code_row_stride, " for ",
          row_bytes, " bytes");
  const int64_t down = view.scale_row_stride;
  const int64_t across = view.scale_column_stride;
  const bool row_major = (scales.columns == 1 || across > 0) &&
                         (scales.rows == 1 || down > (scales.columns - 1) * across);
  const bool column_major = down > 0 && across > (scales.rows - 1) * down;
  require(row_major || column_major, name, " must not have overlapping scales, got strides [", down,
          ", ", across, "] for shape [", scales.rows, ", ", scales.columns, "]");
}

void Checks::view(const char* name, const MutableQuantizedView& view) const {
  this->view(name, read_only(view));
  distinct_places(name, view, view.columns / 2, {view.rows, block_of(view.format, view.columns)});
}

void Checks::view(const char* name, const MutableFp8View& view) const {
  this->view(name, read_only(view));
  distinct_places(name, view, view.columns, scale_shape(read_only(view)));
}

}  // namespace blockscale
