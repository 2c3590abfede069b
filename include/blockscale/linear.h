// out = alpha * x @ weight^T + bias, summed in float32 and rounded once.
#pragma once

#include <variant>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

struct LinearArguments {
  // [M, K]. Floats are rounded to bfloat16; quantized values are used as they are.
  std::variant<MatrixView, QuantizedView> x;
  // [N, K]. On a GPU an unpacked weight is slower.
  std::variant<PackedView, QuantizedView> weight;
  // [M, N]. It may overlap a float x, but no other argument.
  MutableMatrixView out;
  // [1, N], or no data.
  MatrixView bias = {};
  float alpha = 1;
  // If set, a further factor, in the memory of the context's device.
  const float* device_alpha = nullptr;
};

void linear(const Context& context, const LinearArguments& arguments);

}  // namespace blockscale
