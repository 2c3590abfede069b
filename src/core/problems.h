// Validated problems, as the operations hand them to a backend.
#pragma once

#include <variant>

#include "blockscale/linear.h"
#include "core/epilogue.h"

namespace blockscale {

// There is a token, a row and a group, except that kOffsets may have no group.
struct LinearProblem {
  Groups groups;
  int64_t rows;
  int64_t columns;
  InputView x;
  Steps x_steps;
  WeightView weight;
  Steps weight_steps;
  Epilogue epilogue;  // without weight_scales, whose place depends on the backend's layout
  int fp8_columns;    // that share a scale if a float x is to be quantized, else 0
  bool out_overlaps_x;
  bool zeroes_unused_rows = true;  // under Grouping::kOffsets
};

// The source is not empty.
struct DequantizeProblem {
  std::variant<QuantizedView, Fp8View> source;
  MutableMatrixView out;
  double* doubles;  // if set, the contiguous output in place of `out`
};

}  // namespace blockscale
