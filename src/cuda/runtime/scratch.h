// Temporary device memory for one call.
#pragma once

#include <cstddef>

#include "cuda/runtime/device.h"

namespace blockscale::gpu {

class Scratch {
 public:
  Scratch(const Context& context, const Stream& stream, std::size_t bytes) : stream_(stream) {
    if (bytes == 0) return;
    if (context.allocate_scratch) {
      data_ = context.allocate_scratch(bytes);
    } else {
      check(cudaMallocAsync(&data_, bytes, stream.handle()), "allocating scratch memory");
      owned_ = true;
    }
  }
  ~Scratch() {
    if (owned_) cudaFreeAsync(data_, stream_.handle());
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  const Stream& stream_;
  void* data_ = nullptr;
  bool owned_ = false;
};

}  // namespace blockscale::gpu
