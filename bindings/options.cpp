// Operators for the options and for facts about the build.
#include <string>
#include <vector>

#include "tensors.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

std::vector<int64_t> get_options_op(bool defaults) {
  const Options options = defaults ? default_options() : get_options();
  return {options.backend == Backend::kPortable ? 1 : 0, options.batch_invariant ? 1 : 0,
          options.num_sms};
}

void set_options_op(bool portable, bool batch_invariant, int64_t num_sms) {
  set_options(
      {portable ? Backend::kPortable : Backend::kAuto, batch_invariant, static_cast<int>(num_sms)});
}

std::string cpu_instruction_set_op() { return std::string(cpu_instruction_set()); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def("get_options(bool defaults) -> int[]");
  library.def("set_options(bool portable, bool batch_invariant, int num_sms) -> ()");
  library.def("built_with_cuda() -> bool");
  library.def("built_for_hopper() -> bool");
  library.def("cpu_instruction_set() -> str");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("get_options", TORCH_BOX(&get_options_op));
  library.impl("set_options", TORCH_BOX(&set_options_op));
  library.impl("built_with_cuda", TORCH_BOX(&built_with_cuda));
  library.impl("built_for_hopper", TORCH_BOX(&built_for_hopper));
  library.impl("cpu_instruction_set", TORCH_BOX(&cpu_instruction_set_op));
}

}  // namespace blockscale::bindings
