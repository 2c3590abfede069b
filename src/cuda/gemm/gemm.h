// A matrix product whose x is in one of the two forms that the GEMM kernels read.
#pragma once

#include <variant>

#include "core/gemm/linear.h"

namespace blockscale::gpu {

// How a product runs beside its neighbours on the stream. Only Hopper's kernel heeds it.
struct Overlap {
  bool joins_prior = false;  // see LinearProblem::is_independent
  bool leads_next = false;   // the next kernel joins this one, so it may start at once
};

// No dimension but K is zero.
struct Gemm {
  std::variant<MatrixView, Fp8View> x;  // the first is bfloat16 that suits TMA
  Steps x_steps;
  WeightView weight;
  Steps weight_steps;
  Groups groups;
  Epilogue epilogue;
  Overlap overlap = {};
  bool is_rounded_later = false;  // as in LinearProblem

  // Whether tensor cores, which truncate, may sum only so much of K in one launch.
  bool needs_parts() const { return epilogue.out.dtype == DType::kFloat32 && !is_rounded_later; }
};

}  // namespace blockscale::gpu
