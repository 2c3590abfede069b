// Hands a validated problem to the backend of its device.
#pragma once

#include <stdexcept>

#include "core/target.h"

namespace blockscale {

inline constexpr bool kHasCuda = BS_HAS_CUDA;

template <class Problem>
auto dispatch(const Context& context, const Problem& problem,
              const Options& options = get_options()) {
  if (context.device_type != DeviceType::kCuda) return run(cpu::Target{context, options}, problem);
  if constexpr (kHasCuda) {
    return run(gpu::Target{context, options}, problem);
  } else {
    throw std::runtime_error(
        "blockscale: this build has no CUDA kernels; rebuild with -DBLOCKSCALE_CUDA=ON");
  }
}

}  // namespace blockscale
