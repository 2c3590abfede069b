// Quantized matrices back to floats.
#pragma once

#include <variant>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

// Computes (code * block scale) * global scale in float32, then rounds to the type of `out`.
void dequantize(const Context& context, const std::variant<QuantizedView, Fp8View>& source,
                const MutableMatrixView& out);

// The same in float64, to contiguous rows.
void dequantize(const Context& context, const std::variant<QuantizedView, Fp8View>& source,
                double* out);

}  // namespace blockscale
