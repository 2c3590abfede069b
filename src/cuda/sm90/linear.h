// The host side of the Hopper GEMM.
#pragma once

#include "core/epilogue.h"
#include "cuda/runtime/device.h"
#include "plan/linear_plan.h"

namespace blockscale::gpu::sm90 {

const plan::DeviceFacts& device_facts(const Stream& stream);

// `x` is bfloat16, with rows aligned to 16 bytes. No dimension is zero.
void linear(const Stream& stream, const MatrixView& x, const PackedView& weight,
            const Epilogue& epilogue, const plan::LinearPlan& plan);

}  // namespace blockscale::gpu::sm90
