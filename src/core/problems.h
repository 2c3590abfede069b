// Validated problems, as the operations hand them to a backend.
#pragma once

#include <variant>

#include "blockscale/views.h"
#include "core/epilogue.h"

namespace blockscale {

// Neither `tokens` nor `rows` is zero.
struct LinearProblem {
  int64_t tokens;
  int64_t rows;
  int64_t columns;
  std::variant<MatrixView, QuantizedView> x;
  std::variant<PackedView, QuantizedView> weight;
  Epilogue epilogue;  // without weight_scales, whose place depends on the backend's layout
  bool out_overlaps_x;
};

// The source is not empty.
struct DequantizeProblem {
  std::variant<QuantizedView, Fp8View> source;
  MutableMatrixView out;
  double* doubles;  // if set, the contiguous output in place of `out`
};

}  // namespace blockscale
