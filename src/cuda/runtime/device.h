// Errors, device facts and the current device.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "blockscale/context.h"
#include "blockscale/options.h"

namespace blockscale::gpu {

// Throws std::runtime_error, naming `action`, unless `status` is success.
void check(cudaError_t status, const char* action);
void check(CUresult status, const char* action);

// The driver is never linked, so that the library loads on machines without one.
void* driver_function(const char* name);
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define BS_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&name)>(driver_function(#name))

inline constexpr int kMaxDevices = 64;

struct DeviceInfo {
  int compute_capability = 0;  // 90 for Hopper
  int sms = 0;
};

// Makes the context's device current on this thread while it lives.
class Stream {
 public:
  explicit Stream(const Context& context);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  cudaStream_t handle() const { return handle_; }
  int device() const { return device_; }
  const DeviceInfo& info() const { return info_; }

 private:
  cudaStream_t handle_;
  int device_;
  DeviceInfo info_;
  CUcontext prior_context_ = nullptr;
  decltype(&cuCtxSetCurrent) set_context_ = nullptr;
};

// Code for compute_80 does not wait for the prior launch, and has no clusters.
#ifdef BS_PTX_ONLY
inline constexpr bool kHasHopperCode = false;
#else
inline constexpr bool kHasHopperCode = true;
#endif

inline bool uses_hopper_kernels(const Stream& stream, const Options& options) {
  return kHasHopperCode && options.backend != Backend::kPortable &&
         stream.info().compute_capability == 90;
}

inline int usable_sms(const Stream& stream, const Options& options) {
  return options.num_sms > 0 && options.num_sms < stream.info().sms ? options.num_sms
                                                                    : stream.info().sms;
}

}  // namespace blockscale::gpu
