#include "cpu/kernels.h"

#include "cpu/backend.h"

namespace blockscale::cpu {

const Kernels& kernels([[maybe_unused]] Backend backend) {
#ifdef __x86_64__
  if (backend == Backend::kAuto) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return kAvx512Kernels;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2Kernels;
  }
#endif
  return kPortableKernels;
}

std::string_view instruction_set(Backend backend) { return kernels(backend).name; }

}  // namespace blockscale::cpu
