// TMA descriptors.
#pragma once

#include <cuda.h>

#include "core/slab_layout.h"

namespace blockscale::gpu {

// A matrix of 16-bit values with rows aligned to 16 bytes, in swizzled boxes of 64 columns.
CUtensorMap matrix_map(const MatrixView& matrix, int box_rows);

// A packed weight, in boxes of whole units.
CUtensorMap slab_map(const PackedView& weight, int box_slabs, int box_units);

}  // namespace blockscale::gpu
