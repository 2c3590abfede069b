#include "cpu/kernels.h"

#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace blockscale::cpu {
namespace {

#ifdef __x86_64__
// Not every compiler's __builtin_cpu_supports knows this one.
bool has_f16c() {
  unsigned ignored = 0;
  unsigned features = 0;
  return __get_cpuid(1, &ignored, &ignored, &features, &ignored) != 0 && (features & bit_F16C) != 0;
}

// Linux lets a process use the tile registers only once it has asked.
bool enable_amx() {
  constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned ignored = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &ignored, &ignored, &ignored, &features) != 0 &&
         (features & kTilesAndBf16) == kTilesAndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

std::span<const Kernels* const> supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found = {&kPortableKernels};
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c())
      return found;
    found.push_back(&kAvx2Kernels);
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) return found;
    found.push_back(&kAvx512Kernels);
    if (!enable_amx()) return found;
    static Kernels amx = kAvx512Kernels;
    amx.name = "amx";
    amx.bf16_panels = &kAmxPanels;
    found.push_back(&amx);
#endif
    return found;
  }();
  return supported;
}

const Kernels& kernels(Backend backend) {
  return backend == Backend::kPortable ? kPortableKernels : *supported_kernels().back();
}

}  // namespace blockscale::cpu

std::string_view blockscale::cpu_instruction_set() {
  return cpu::kernels(get_options().backend).name;
}
