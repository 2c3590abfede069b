// The router's rules, for route() and routed_moe().
#pragma once

#include "blockscale/route.h"
#include "ops/checks.h"

namespace blockscale {

void check_route(const Checks& checks, const RouteArguments& arguments);

}  // namespace blockscale
