#include "blockscale/swizzle.h"

#include "core/quantize/swizzle.h"
#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale {
namespace {

// Returns the size of the swizzled form.
template <Access kAccess>
int64_t check_plain(const Checks& checks, const char* name, const BasicScaleBytes<kAccess>& plain,
                    int64_t experts) {
  checks.dimensions(name, plain.rows, plain.columns);
  checks.require(experts >= 0 && experts <= kMaxDimension, "experts must be from 0 to ",
                 kMaxDimension, ", got ", experts);
  const int64_t rows = swizzled_rows(plain.rows, experts);
  checks.require(plain.batches >= 0 && plain.batches <= kMaxDimension / larger<int64_t>(rows, 1),
                 "the swizzled scales must have at most ", kMaxDimension, " rows, got ",
                 plain.batches, " x ", rows);
  for (const int64_t stride : {plain.batch_stride, plain.row_stride, plain.column_stride}) {
    checks.require(stride >= 0, name, " must not have a negative stride, got ", stride);
  }
  checks.memory(name, plain.data, plain.batches * plain.rows * plain.columns, 1);
  return plain.batches * rows * swizzled_columns(plain.columns);
}

template <Access kAccess>
Extent extent_of(const BasicScaleBytes<kAccess>& plain) {
  return grid_extent(plain.data, 1,
                     {{plain.batches, plain.batch_stride},
                      {plain.rows, plain.row_stride},
                      {plain.columns, plain.column_stride}});
}

void check_and_dispatch(const Checks& checks, const Context& context, const ScaleBytes& scales,
                        const std::int32_t* offsets, int64_t experts, uint8_t* out) {
  const int64_t bytes = check_plain(checks, "scales", scales, experts);
  checks.memory("out", out, bytes, 16);
  const Extent written = extent(out, bytes, 1);
  checks.require(!written.overlaps(extent_of(scales)) &&
                     !written.overlaps(extent(offsets, experts + 1, sizeof *offsets)),
                 "out must not overlap scales or offsets");
  if (bytes > 0) dispatch(context, SwizzleProblem{scales, offsets, experts, out});
}

}  // namespace

void swizzle_scales(const Context& context, const ScaleBytes& scales, uint8_t* out) {
  check_and_dispatch(Checks("swizzle_scales", context), context, scales, nullptr, 1, out);
}

void swizzle_scales(const Context& context, const ScaleBytes& scales, const std::int32_t* offsets,
                    int64_t experts, uint8_t* out) {
  const Checks checks("swizzle_scales", context);
  checks.require(scales.batches == 1, "scales must be one batch if there are offsets, got ",
                 scales.batches);
  checks.memory("offsets", offsets, 1, sizeof *offsets);
  check_and_dispatch(checks, context, scales, offsets, experts, out);
}

void unswizzle_scales(const Context& context, const uint8_t* swizzled,
                      const MutableScaleBytes& out) {
  const Checks checks("unswizzle_scales", context);
  const int64_t bytes = check_plain(checks, "out", out, 1);
  checks.memory("swizzled", swizzled, bytes, 1);
  if (bytes == 0) return;
  checks.require((out.columns == 1 || out.column_stride == 1) &&
                     (out.rows == 1 || out.row_stride == out.columns) &&
                     (out.batches == 1 || out.batch_stride == out.rows * out.columns),
                 "out must be contiguous, got strides [", out.batch_stride, ", ", out.row_stride,
                 ", ", out.column_stride, "]");
  checks.require(!extent(swizzled, bytes, 1).overlaps(extent_of(out)),
                 "out must not overlap swizzled");
  dispatch(context, UnswizzleProblem{swizzled, out});
}

}  // namespace blockscale
