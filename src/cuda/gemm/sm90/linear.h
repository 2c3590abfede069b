// The host side of the Hopper GEMM.
#pragma once

#include <optional>

#include "core/moe/combining.h"
#include "cuda/gemm/gemm.h"
#include "cuda/runtime/device.h"
#include "plan/linear_plan.h"

namespace blockscale::gpu::sm90 {

const plan::DeviceFacts& device_facts(const Stream& stream);

// The shape to plan for, unless the formats, blocks or strides are none that the kernels take.
std::optional<plan::LinearShape> tuned_shape(const Gemm& gemm);

void linear(const Stream& stream, const Gemm& gemm, plan::Pairing pairing,
            const plan::LinearPlan& plan);

// As try_combining() in core/moe/combining.h.
bool try_combining(const Stream& stream, const Gemm& gemm, const plan::LinearShape& shape,
                   RoutedTerms terms);

}  // namespace blockscale::gpu::sm90
