// Builds an instruction set's table of kernels.
#pragma once

#include "cpu/isa/floats.h"
#include "cpu/isa/multiply.h"

namespace blockscale::cpu {

template <class Isa>
constexpr Multipliers make_multipliers(bool for_fp8) {
  using M = Multiply<Isa>;
  Multiplier rows{.multiply = for_fp8 ? M::template rows_of<Fp8Row<Isa>> : M::fp4_rows,
                  .column_order = {},
                  .strip_tokens = 1,
                  .x_in_pairs = false,
                  .task_rows = M::kTaskRows,
                  .task_tokens = kMaxTaskTokens,
                  .least_tokens = 1};
  for (int position = 0; position < kRun; ++position)
    rows.column_order[position] = for_fp8 ? Fp8Row<Isa>::column(position) : Isa::column(position);
  Multiplier panels = rows;
  panels.multiply = for_fp8 ? M::template panels_of<Fp8Row<Isa>> : M::fp4_panels;
  panels.strip_tokens = M::kStripTokens;
  panels.least_tokens = M::kStripTokens * 3 / 4 + 1;
  return {rows, panels};
}

template <class Isa>
constexpr Kernels make_kernels(const char* name) {
  return {name,    make_multipliers<Isa>(false), make_multipliers<Isa>(true),
          nullptr, Multiply<Isa>::store_sums,    FloatLoops<Isa>::kKernels};
}

}  // namespace blockscale::cpu
