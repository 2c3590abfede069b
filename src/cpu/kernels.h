// The inner loops, which are compiled once for each instruction set.
#pragma once

#include <span>

#include "blockscale/options.h"
#include "core/gemm/linear.h"
#include "core/quantize/search.h"
#include "cpu/tables.h"

namespace blockscale::cpu {

// Weights are decoded in runs of this many columns; x is padded with zeros to match.
inline constexpr int kRun = 32;

inline constexpr int kMaxTaskRows = 96;
inline constexpr int kMaxTaskTokens = 512;
using SumRow = float[kMaxTaskTokens + 16];  // the 16 spread the rows over the cache's sets

// Into the L2. The address need not exist.
BS_INLINE void prefetch(const void* base, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave its array
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes),
                     0, 2);
}

// One thread's piece of a matrix product.
struct Task {
  QuantizedView weight;  // for the FP4 kernels, with `tables`
  const ValueTables* tables;
  Fp8View fp8_weight;
  MatrixView bf16_weight;
  int64_t first_row;
  int rows;
  const float* x;  // at the task's first token
  int tokens;
  int64_t padded_columns;
  SumRow* sums;  // [kMaxTaskRows], to be overwritten
};

// A kernel for tasks, and how it wants them. x is [strips][padded_columns][strip_tokens].
struct Multiplier {
  void (*multiply)(const Task& task);
  uint8_t column_order[kRun];  // the column of a run that each position of x holds
  int strip_tokens;
  bool x_in_pairs;  // two positions share a float's place, as bfloat16
  int task_rows;
  int task_tokens;
  int least_tokens;  // for which it is the faster one
};

struct Multipliers {
  Multiplier rows;    // decodes in registers; a token's sums do not depend on the other tokens
  Multiplier panels;  // decodes a panel once for many tokens
};

// Loops over one row, held as floats.
struct FloatKernels {
  void (*load_row)(const MatrixView& x, int64_t row, bool add, float* values);
  void (*store_row)(const float* values, const MutableMatrixView& out, int64_t row);
  uint32_t (*amax)(const float* values, int64_t count);  // the largest magnitude_bits()
  double (*sum_of_squares)(const float* values, int64_t count);
  void (*normalize)(float* values, int64_t count, float inv_rms, const float* weight);
  void (*encode_fp4)(const float* values, const QuantizeProblem& problem, int64_t row,
                     float global_scale);
  void (*search_fp4)(const float* values, const float* importance,
                     const MutableQuantizedView& quantized, int64_t row);
  void (*encode_fp8)(const float* values, int64_t count, float scale, uint8_t* codes);
  // The indexer's sums for one page, from `queries` [heads, 128] and `keys` [128, 64].
  void (*score_page)(const float* queries, const float* weights, int64_t heads, const float* keys,
                     float* sums);
};

inline uint32_t finite_amax(const FloatKernels& isa, const float* values, int64_t count) {
  uint32_t amax = isa.amax(values, count);
  if (amax < kInfinityBits) return amax;
  amax = 0;
  for (int64_t i = 0; i < count; ++i) amax = larger(amax, finite_magnitude_bits(values[i]));
  return amax;
}

struct Kernels {
  const char* name;
  Multipliers fp4;
  Multipliers fp8;
  Multipliers bf16;
  const Multiplier* bf16_panels;  // if set, replaces fp4.panels where x is exact in bfloat16

  void (*store_sums)(const Epilogue& epilogue, const Task& task, int64_t first_token);

  FloatKernels floats;
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Multiplier kAmxPanels;

// Those that this CPU can run, from the portable ones to the fastest.
std::span<const Kernels* const> supported_kernels();

const Kernels& kernels(Backend backend);

// Some of the run() functions with a chosen instruction set.
void run_with(const FloatKernels& isa, const Context& context, const QuantizeProblem& problem);
void run_with(const FloatKernels& isa, const Context& context, const SearchProblem& problem);
void run_with(const Kernels& isa, const Target& target, const LinearProblem& problem);

}  // namespace blockscale::cpu
