// Grouped products in which each group's rows start at a multiple of 128, with padding between.
#pragma once

#include <cstdint>

#include "blockscale/linear.h"

namespace blockscale {

// Which rows of padding are set to zero, whatever x holds there. The others are unspecified.
enum class Zeros : std::uint8_t {
  kNone,
  kTails,  // those in a run of 128 rows that has a group
  kAll,
};

// A negative entry of `row_groups` marks padding.
void indexed_linear(const Context& context, const GroupedArguments& arguments,
                    const std::int32_t* row_groups, Zeros zeros);

// Group g has the rows up to ends[g], from the first multiple of 128 that no earlier group has.
void padded_linear(const Context& context, const GroupedArguments& arguments,
                   const std::int32_t* ends, Zeros zeros = Zeros::kNone);

}  // namespace blockscale
