// Builds an instruction set's table of kernels.
#pragma once

#include "cpu/isa/floats.h"
#include "cpu/isa/multiply.h"

namespace blockscale::cpu {

template <class Isa>
constexpr Multipliers make_multipliers(void (*by_rows)(const Task&), void (*by_panels)(const Task&),
                                       int (*column)(int)) {
  using M = Multiply<Isa>;
  Multiplier rows{.multiply = by_rows,
                  .column_order = {},
                  .strip_tokens = 1,
                  .x_in_pairs = false,
                  .task_rows = M::kTaskRows,
                  .task_tokens = kMaxTaskTokens,
                  .least_tokens = 1};
  for (int position = 0; position < kRun; ++position)
    rows.column_order[position] = column(position);
  Multiplier panels = rows;
  panels.multiply = by_panels;
  panels.strip_tokens = M::kStripTokens;
  panels.least_tokens = M::kStripTokens * 3 / 4 + 1;
  return {rows, panels};
}

template <class Isa, class Row>
constexpr Multipliers make_multipliers() {
  using M = Multiply<Isa>;
  return make_multipliers<Isa>(M::template rows_of<Row>, M::template panels_of<Row>, Row::column);
}

template <class Isa>
constexpr Kernels make_kernels(const char* name) {
  using M = Multiply<Isa>;
  return {name,
          make_multipliers<Isa>(M::fp4_rows, M::fp4_panels, Isa::column),
          make_multipliers<Isa, Fp8Row<Isa>>(),
          make_multipliers<Isa, Bf16Row<Isa>>(),
          nullptr,
          M::store_sums,
          FloatLoops<Isa>::kKernels};
}

}  // namespace blockscale::cpu
