// Process-wide options, and facts about this build.
#pragma once

#include <cstdint>
#include <string_view>

namespace blockscale {

enum class Backend : std::uint8_t {
  kAuto,      // the fastest kernels for the device
  kPortable,  // kernels that need no Hopper instructions and no x86 vector extensions
};

struct Options {
  Backend backend = Backend::kAuto;
  bool batch_invariant = false;  // a row's bits depend on no other row, nor on num_sms
  int num_sms = 0;               // the most SMs that a matrix product occupies; 0 for all
};

// What BLOCKSCALE_BACKEND and BLOCKSCALE_BATCH_INVARIANT say. It holds until set_options().
Options default_options();
Options get_options();
void set_options(const Options& options);

bool built_with_cuda();
bool built_for_hopper();  // with its own kernels, beside the portable ones

// The instruction set that the CPU kernels use under the current options.
std::string_view cpu_instruction_set();

}  // namespace blockscale
