#include "cuda/runtime/launch.h"

#include <mutex>
#include <unordered_map>

namespace blockscale::gpu {
namespace {

// A kernel's allowance only grows, so no launch of another thread can lose its own.
void allow(const Stream& stream, const void* kernel, const Grid& grid) {
  struct Allowance {
    std::size_t shared_bytes = std::size_t{48} << 10;
    int cluster = 8;
  };
  if (grid.shared_bytes <= Allowance{}.shared_bytes && grid.cluster <= Allowance{}.cluster) return;
  struct Allowances {
    std::mutex mutex;
    std::unordered_map<const void*, Allowance> of_kernel;
  };
  static std::array<Allowances, kMaxDevices> devices;
  Allowances& device = devices.at(stream.device());
  const std::lock_guard lock(device.mutex);
  Allowance& allowed = device.of_kernel[kernel];
  if (grid.shared_bytes > allowed.shared_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "reserving shared memory");
    allowed.shared_bytes = grid.shared_bytes;
  }
  if (grid.cluster > allowed.cluster) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing a large cluster");
    allowed.cluster = grid.cluster;
  }
}

cudaLaunchAttribute cluster_attribute(const Grid& grid) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  return attribute;
}

cudaLaunchConfig_t launch_config(const Grid& grid, cudaLaunchAttribute* attributes) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.attrs = attributes;
  return config;
}

}  // namespace

void launch_untyped(const Stream& stream, const void* kernel, const Grid& grid, void** arguments) {
  allow(stream, kernel, grid);
  std::array<cudaLaunchAttribute, 3> attributes{};
  cudaLaunchConfig_t config = launch_config(grid, attributes.data());
  config.stream = stream.handle();
  if (kHasHopperCode && stream.info().compute_capability >= 90) {
    cudaLaunchAttribute& overlap = attributes.at(config.numAttrs++);
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    // Two kernels share an SM only if they divide it alike into shared memory and L1. For a large
    // grid, the L1 matters more than that.
    if (!grid.needs_l1 &&
        int64_t{grid.blocks.x} * grid.blocks.y <= int64_t{2} * stream.info().sms) {
      cudaLaunchAttribute& share = attributes.at(config.numAttrs++);
      share.id = cudaLaunchAttributePreferredSharedMemoryCarveout;
      share.val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    }
  }
  if (grid.cluster > 1) attributes.at(config.numAttrs++) = cluster_attribute(grid);
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

int resident_clusters(const Stream& stream, const void* kernel, const Grid& grid) {
  allow(stream, kernel, grid);
  cudaLaunchAttribute attribute = cluster_attribute(grid);
  cudaLaunchConfig_t config = launch_config(grid, &attribute);
  config.numAttrs = 1;
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "counting clusters");
  return clusters;
}

}  // namespace blockscale::gpu
