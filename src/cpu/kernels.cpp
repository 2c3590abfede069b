#include "cpu/kernels.h"

#include <vector>

#include "cpu/backend.h"

namespace blockscale::cpu {

std::span<const Kernels* const> supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found = {&kPortableKernels};
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back(&kAvx2Kernels);
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) return found;
    found.push_back(&kAvx512Kernels);
#endif
    return found;
  }();
  return supported;
}

const Kernels& kernels(Backend backend) {
  return backend == Backend::kPortable ? kPortableKernels : *supported_kernels().back();
}

std::string_view instruction_set(Backend backend) { return kernels(backend).name; }

}  // namespace blockscale::cpu
