// How prenorm_linear cuts K.
#pragma once

#include "blockscale/prenorm.h"
#include "core/base.h"
#include "core/target.h"

namespace blockscale {

inline constexpr int kPrenormStep = 32;

// The last parts may be empty.
constexpr int64_t part_columns(const PrenormArguments& arguments) {
  return round_up(ceil_div(arguments.x.columns, arguments.splits), kPrenormStep);
}

namespace cpu {
void run(const Target& target, const PrenormArguments& arguments);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const PrenormArguments& arguments);
}  // namespace gpu

}  // namespace blockscale
