// Load-time rearrangement of weights for a device's kernels. It changes no value.
#pragma once

#include <cstdint>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

// Always a multiple of 16.
std::int64_t packed_bytes(DeviceType device_type, Format format, std::int64_t rows,
                          std::int64_t columns);

// Throws if a scale is NaN or infinite, or an MXFP4 scale byte is above 252. For FP8 inputs, it
// also throws unless the weight is MXFP4 that E4M3 holds exactly. Synchronizes.
void check_packable(const Context& context, const QuantizedView& weight,
                    InputFormat input_format = InputFormat::kBf16);

// Calls check_packable, then fills `out`.
void pack(const Context& context, const QuantizedView& weight, const MutablePackedView& out);

// `out` needs room for a global scale a row.
void unpack(const Context& context, const PackedView& weight, const MutableQuantizedView& out);

}  // namespace blockscale
