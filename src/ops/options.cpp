#include "blockscale/options.h"

#include <cstdlib>
#include <mutex>
#include <optional>

#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale {
namespace {

std::string_view environment(const char* name, std::string_view fallback) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? fallback : value;
}

std::mutex mutex;
std::optional<Options> current;

}  // namespace

Options default_options() {
  const Checks checks("options", {});
  const std::string_view backend = environment("BLOCKSCALE_BACKEND", "auto");
  checks.require(backend == "auto" || backend == "portable",
                 "BLOCKSCALE_BACKEND must be auto or portable, got '", backend, "'");
  const std::string_view flag = environment("BLOCKSCALE_BATCH_INVARIANT", "0");
  const bool is_on = flag == "1" || flag == "true" || flag == "True";
  checks.require(is_on || flag == "0" || flag == "false" || flag == "False",
                 "BLOCKSCALE_BATCH_INVARIANT must be 0, 1, false or true, got '", flag, "'");
  return {backend == "auto" ? Backend::kAuto : Backend::kPortable, is_on};
}

Options get_options() {
  const std::lock_guard lock(mutex);
  if (!current) current = default_options();
  return *current;
}

void set_options(const Options& options) {
  Checks("set_options", {})
      .require(options.num_sms >= 0, "num_sms must not be negative, got ", options.num_sms);
  const std::lock_guard lock(mutex);
  current = options;
}

bool built_with_cuda() { return kHasCuda; }

bool built_for_hopper() { return kHasCuda && BS_IS_PTX_ONLY == 0; }

}  // namespace blockscale
