// Kernel launches.
#pragma once

#include <array>
#include <cstddef>

#include "cuda/runtime/device.h"

namespace blockscale::gpu {

struct Grid {
  dim3 blocks;
  int threads;
  std::size_t shared_bytes = 0;
  int cluster = 1;  // blocks along x
  bool needs_l1 = false;
};

// For host code that picks a kernel without seeing its source.
struct Kernel {
  const void* function;
  int threads;
  std::size_t shared_bytes;
};

// On Hopper and later the kernel may start before the prior one has ended, so every kernel must
// call wait_for_prior_kernel() before it touches global memory.
//
// A grid that asks for over 48 KiB of shared memory, or over 8 blocks a cluster, gets CUDA's opt-in
// here. A kernel that asks for less has to keep its static shared memory within those 48 KiB too.
void launch_untyped(const Stream& stream, const void* kernel, const Grid& grid, void** arguments);

template <class... Parameters>
void launch(const Stream& stream, void (*kernel)(Parameters...), const Grid& grid,
            std::type_identity_t<Parameters>... arguments) {
  std::array<void*, sizeof...(Parameters)> pointers = {&arguments...};
  launch_untyped(stream, reinterpret_cast<const void*>(kernel), grid, pointers.data());
}

// How many of the grid's clusters the device can hold at once.
int resident_clusters(const Stream& stream, const void* kernel, const Grid& grid);

}  // namespace blockscale::gpu
