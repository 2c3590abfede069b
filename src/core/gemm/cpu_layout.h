// The packed layout of FP4 weights on CPUs. The kernels read the plain layout at full speed, so it
// is just that, contiguous: the codes, the block scales, then a float32 global scale a row.
#pragma once

#include "core/access.h"

namespace blockscale::cpu {

struct Layout {
  int64_t scale_offset;
  int64_t global_scale_offset;
  int64_t bytes;

  Layout(Format format, int64_t rows, int64_t columns)
      : scale_offset(rows * columns / 2),
        global_scale_offset(round_up(scale_offset + rows * block_of(format, columns), 4)),
        bytes(round_up(global_scale_offset + rows * 4, 16)) {}
};

template <Access kAccess>
BasicQuantizedView<kAccess> plain_view(const BasicPackedView<kAccess>& weight) {
  const Layout layout(weight.format, weight.rows, weight.columns);
  return {
      .format = weight.format,
      .rows = weight.rows,
      .columns = weight.columns,
      .codes = weight.bytes,
      .code_row_stride = weight.columns / 2,
      .scales = weight.bytes + layout.scale_offset,
      .scale_row_stride = block_of(weight.format, weight.columns),
      .scale_column_stride = 1,
      .global_scale = {
          reinterpret_cast<Pointer<kAccess, float>>(weight.bytes + layout.global_scale_offset), 1}};
}

}  // namespace blockscale::cpu
