// Builds an instruction set's table of kernels.
#pragma once

#include "cpu/isa/multiply.h"
#include "cpu/isa/quantize.h"

namespace blockscale::cpu {

template <class Isa>
constexpr Kernels make_kernels(const char* name) {
  Kernels kernels{.name = name,
                  .column_order = {},
                  .multiply_rows = Multiply<Isa>::rows,
                  .multiply_panels = Multiply<Isa>::panels,
                  .group_tokens = Multiply<Isa>::kGroupTokens,
                  .row_amax = Quantize<Isa>::row_amax,
                  .quantize_row = Quantize<Isa>::row};
  for (int position = 0; position < kRun; ++position)
    kernels.column_order[position] = Isa::column(position);
  return kernels;
}

}  // namespace blockscale::cpu
