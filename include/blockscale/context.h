// Where a call runs. Every operation throws std::invalid_argument for a bad argument, before it
// writes anything, and std::runtime_error when CUDA fails.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace blockscale {

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Context {
  DeviceType device_type = DeviceType::kCpu;
  int device_index = 0;
  void* stream = nullptr;  // a cudaStream_t
  int threads = 0;         // on the CPU; 0 leaves the choice to OpenMP

  // Supplies temporary device memory, aligned to 16 bytes, at most once a call. The memory must
  // stay valid until the stream has run the call. If empty, cudaMallocAsync supplies it.
  std::function<void*(std::size_t bytes)> allocate_scratch = nullptr;

  // A promise that no work still pending on the stream writes the weights. Hopper's kernels for the
  // hyper-connections, and for products with up to 16 tokens, then load them early.
  bool constant_weights = false;

  // If set, it is told when a large product gets a slow kernel: once a process for each cause.
  void (*warn)(const char* message) = nullptr;
};

}  // namespace blockscale
