// Stacks of matrices, which a view of the first one and its Steps describe.
#pragma once

#include "core/access.h"

namespace blockscale {

// A stack's matrix, from its first one.
template <Access kAccess>
BS_INLINE BasicMatrixView<kAccess> matrix_at(BasicMatrixView<kAccess> view, const Steps& steps,
                                             int64_t index) {
  view.data = static_cast<Pointer<kAccess, char>>(view.data) +
              index * steps.data * element_bytes(view.dtype);
  return view;
}

BS_INLINE RowScales advanced(RowScales scales, int64_t distance) {
  if (scales.data != nullptr) scales.data += distance;
  return scales;
}

BS_INLINE QuantizedView matrix_at(QuantizedView view, const Steps& steps, int64_t index) {
  view.codes += index * steps.data;
  view.scales += index * steps.scales;
  view.global_scale = advanced(view.global_scale, index * steps.global_scale);
  return view;
}

BS_INLINE Fp8View matrix_at(Fp8View view, const Steps& steps, int64_t index) {
  view.codes += index * steps.data;
  view.scales = static_cast<const char*>(view.scales) + index * steps.scales * scale_bytes(view);
  view.global_scale = advanced(view.global_scale, index * steps.global_scale);
  return view;
}

BS_INLINE PackedView matrix_at(PackedView view, const Steps& steps, int64_t index) {
  view.bytes += index * steps.data;
  return view;
}

}  // namespace blockscale
