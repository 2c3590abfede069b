// Division by a number that the host knows, as a multiplication.
#pragma once

#include <bit>

#include "core/base.h"

namespace blockscale::plan {

// Exact for divisors from 1, and dividends from 0, up to 2^31 - 1.
class Divisor {
 public:
  constexpr Divisor() : Divisor(1) {}
  constexpr explicit Divisor(uint32_t value)
      : shift_(static_cast<int>(std::bit_width(value - 1))),
        multiplier_(static_cast<uint32_t>(((uint64_t{1} << (31 + shift_)) + value - 1) / value)) {}

  BS_INLINE constexpr int quotient(int dividend) const {
    const uint32_t doubled = 2 * static_cast<uint32_t>(dividend);
    return static_cast<int>(static_cast<uint32_t>(uint64_t{doubled} * multiplier_ >> 32) >> shift_);
  }

 private:
  int shift_;
  uint32_t multiplier_;
};

}  // namespace blockscale::plan
