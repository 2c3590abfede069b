// How prenorm_linear cuts K.
#pragma once

#include "blockscale/prenorm.h"
#include "core/base.h"

namespace blockscale {

inline constexpr int kPrenormStep = 32;

// The last parts may be empty.
constexpr int64_t part_columns(const PrenormArguments& arguments) {
  return round_up(ceil_div(arguments.x.columns, arguments.splits), kPrenormStep);
}

}  // namespace blockscale
