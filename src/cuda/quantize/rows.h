// The one row kernel that other kernels' files launch.
#pragma once

#include "core/quantize/quantizer.h"
#include "cuda/runtime/device.h"

namespace blockscale::gpu {

void quantize_nvfp4_rows(const Stream& stream, const QuantizeProblem& problem);

}  // namespace blockscale::gpu
