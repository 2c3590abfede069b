// A validated matrix product.
#pragma once

#include <variant>

#include "blockscale/linear.h"
#include "core/gemm/epilogue.h"
#include "core/target.h"

namespace blockscale {

// There is a token, a row and a group, except that kOffsets may have no group.
struct LinearProblem {
  Groups groups = {};
  int64_t rows = 0;
  int64_t columns = 0;
  InputView x;
  Steps x_steps = {};
  WeightView weight;
  Steps weight_steps = {};
  Epilogue epilogue;    // without weight_scales, whose place depends on the backend's layout
  int fp8_columns = 0;  // that share a scale if a float x is to be quantized, else 0
  bool out_overlaps_x = false;
  bool is_rounded_later = false;   // to bfloat16, so a float32 result need not have all its bits
  bool zeroes_unused_rows = true;  // under Grouping::kOffsets
  // It shares nothing with the prior kernel that either writes, and that one lets the next start
  // only once all before it have ended. The two may then run side by side.
  bool is_independent = false;
};

// Products of one x, at least one, which are each a single matrix. Without a norm, some may have
// that x as FP8.
struct SharedInputProblem {
  std::span<const LinearProblem> products;
  InputNorm norm;

  bool has_norm() const { return norm.weight.data != nullptr; }
};

namespace cpu {
void run(const Target& target, const LinearProblem& problem);
void run(const Target& target, const SharedInputProblem& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const LinearProblem& problem);
void run(const Target& target, const SharedInputProblem& problem);
}  // namespace gpu

}  // namespace blockscale
