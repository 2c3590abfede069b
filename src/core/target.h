// Where a validated problem runs. Each problem's header declares a run() in both namespaces, and
// the type of its first argument lets ops/dispatch.h find them without a list.
#pragma once

#include "blockscale/context.h"
#include "blockscale/options.h"

namespace blockscale::cpu {

struct Target {
  const Context& context;
  Options options;
};

}  // namespace blockscale::cpu

namespace blockscale::gpu {

struct Target {
  const Context& context;
  Options options;
};

}  // namespace blockscale::gpu
