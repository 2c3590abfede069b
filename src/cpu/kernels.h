// The inner loops, which are compiled once for each instruction set.
#pragma once

#include <span>

#include "blockscale/options.h"
#include "core/quantizer.h"
#include "cpu/tables.h"

namespace blockscale::cpu {

// Weights are decoded in runs of this many columns; x is padded with zeros to match.
inline constexpr int kRun = 32;

inline constexpr int kTaskRows = 48;
inline constexpr int kTaskTokens = 512;

// One thread's piece of a matrix product.
struct Task {
  QuantizedView weight;
  const ValueTables* tables;
  int64_t first_row;
  int rows;
  const float* x;  // at the task's first token, with each run in the kernels' column_order
  int tokens;
  int64_t padded_columns;
  float (*sums)[kTaskTokens];  // [kTaskRows], to be overwritten
};

struct Kernels {
  const char* name;
  uint8_t column_order[kRun];  // the column of a run that each decoded position holds

  // Decodes in registers: for few tokens. x is [tokens][padded_columns]. A token's sums do not
  // depend on the other tokens.
  void (*multiply_rows)(const Task& task);

  // Decodes a panel once for many tokens. x is [groups][padded_columns][group_tokens].
  void (*multiply_panels)(const Task& task);
  int group_tokens;

  // The largest finite_magnitude_bits() of a row.
  uint32_t (*row_amax)(const MatrixView& x, int64_t row);
  void (*quantize_row)(const QuantizeProblem& problem, int64_t row, float global_scale);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

// Those that this CPU can run, from the portable ones to the fastest.
std::span<const Kernels* const> supported_kernels();

const Kernels& kernels(Backend backend);

}  // namespace blockscale::cpu
