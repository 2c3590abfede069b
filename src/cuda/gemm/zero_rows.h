#pragma once

#include "blockscale/views.h"
#include "core/gemm/groups.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {

// Zeroes the rows that lie before the first of the offsets, or beyond all of them.
void zero_unused_rows(const Stream& stream, const Groups& groups, const MutableMatrixView& out);

}  // namespace blockscale::gpu
