// A matrix product whose x is in one of the two forms that the GEMM kernels read.
#pragma once

#include <variant>

#include "core/gemm/linear.h"

namespace blockscale::gpu {

// No dimension but K is zero.
struct Gemm {
  std::variant<MatrixView, Fp8View> x;  // the first is bfloat16 that suits TMA
  Steps x_steps;
  WeightView weight;
  Steps weight_steps;
  Groups groups;
  Epilogue epilogue;
};

}  // namespace blockscale::gpu
