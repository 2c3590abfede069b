// The parts of the grouped products that are no product.
#pragma once

#include "core/gemm/padding.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {

// Zeroes the rows that lie before the first of the offsets, or beyond all of them.
void zero_unused_rows(const Stream& stream, const Groups& groups, const MutableMatrixView& out);

// If there is a group, this directly follows the product, and runs beside it once that allows.
void zero_padding(const Stream& stream, const ZeroPaddedProblem& problem);

}  // namespace blockscale::gpu
