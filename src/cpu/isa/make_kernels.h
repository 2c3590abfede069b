// Builds an instruction set's table of kernels.
#pragma once

#include "cpu/isa/floats.h"
#include "cpu/isa/multiply.h"

namespace blockscale::cpu {

template <class Isa>
constexpr Kernels make_kernels(const char* name) {
  using M = Multiply<Isa>;
  Multiplier rows{.multiply = M::rows,
                  .column_order = {},
                  .group_tokens = 1,
                  .x_in_pairs = false,
                  .task_rows = M::kTaskRows,
                  .task_tokens = kMaxTaskTokens,
                  .least_tokens = 1};
  for (int position = 0; position < kRun; ++position)
    rows.column_order[position] = Isa::column(position);
  Multiplier panels = rows;
  panels.multiply = M::panels;
  panels.group_tokens = M::kGroupTokens;
  panels.least_tokens = M::kGroupTokens * 3 / 4 + 1;
  return {name, rows, panels, M::store_sums, FloatLoops<Isa>::kKernels};
}

}  // namespace blockscale::cpu
