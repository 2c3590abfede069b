#include "cuda/runtime/device.h"

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace blockscale::gpu {
namespace {

std::vector<DeviceInfo> query_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting devices");
  std::vector<DeviceInfo> devices;
  for (int device = 0; device < count && device < kMaxDevices; ++device) {
    const auto query = [&](cudaDeviceAttr attribute) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, attribute, device), "querying a device");
      return value;
    };
    devices.push_back(
        {query(cudaDevAttrComputeCapabilityMajor) * 10 + query(cudaDevAttrComputeCapabilityMinor),
         query(cudaDevAttrMultiProcessorCount)});
  }
  return devices;
}

DeviceInfo device_info(int device) {
  static const std::vector<DeviceInfo> devices = query_devices();
  if (device < 0 || device >= static_cast<int>(devices.size())) {
    throw std::invalid_argument("blockscale: there is no CUDA device " + std::to_string(device));
  }
  const DeviceInfo info = devices[device];
  if (info.compute_capability < 80) {
    throw std::runtime_error("blockscale: GPUs need compute capability 8.0 or more, got " +
                             std::to_string(info.compute_capability / 10) + "." +
                             std::to_string(info.compute_capability % 10));
  }
  return info;
}

[[noreturn]] void fail(const char* action, const char* reason) {
  throw std::runtime_error(std::string("blockscale: CUDA failed while ") + action + ": " + reason);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call starts clean
  fail(action, cudaGetErrorString(status));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  BS_DRIVER_FUNCTION(cuGetErrorString)(status, &reason);
  fail(action, reason == nullptr ? "unknown error" : reason);
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "loading the driver");
  if (function == nullptr) fail("looking for a driver function", name);
  return function;
}

// The driver's context is saved, not the runtime's device: a fresh thread has no context, and
// restoring its device 0 would create one there.
Stream::Stream(const Context& context)
    : handle_(static_cast<cudaStream_t>(context.stream)),
      device_(context.device_index),
      info_(device_info(device_)) {
  static const auto get_context = BS_DRIVER_FUNCTION(cuCtxGetCurrent);
  static const auto set_context = BS_DRIVER_FUNCTION(cuCtxSetCurrent);
  set_context_ = set_context;
  check(get_context(&prior_context_), "reading the current context");
  // Mostly the device is current already, and then nothing needs setting or restoring.
  thread_local std::pair<int, CUcontext> last = {-1, nullptr};
  if (last == std::pair(device_, prior_context_)) {
    prior_context_ = nullptr;
    return;
  }
  check(cudaSetDevice(device_), "selecting the device");
  CUcontext current = nullptr;
  check(get_context(&current), "reading the current context");
  last = {device_, current};
}

Stream::~Stream() {
  if (prior_context_ != nullptr) set_context_(prior_context_);
}

}  // namespace blockscale::gpu
