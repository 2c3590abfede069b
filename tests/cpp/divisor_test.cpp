#include "plan/divisor.h"

#include <gtest/gtest.h>

#include <climits>

namespace blockscale::plan {
namespace {

TEST(Divisor, IsExactOnBothSidesOfAMultiple) {
  for (const int value : {1, 2, 3, 4, 7, 127, 128, 129, 65535, 1 << 30, (1 << 30) + 1, INT_MAX}) {
    const Divisor divisor(value);
    for (const int near : {0, 1, 1000, 1 << 20, 1 << 30, INT_MAX}) {
      const int multiple = near / value * value;
      for (const int dividend : {near, multiple, larger(multiple - 1, 0)})
        EXPECT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
    }
  }
}

}  // namespace
}  // namespace blockscale::plan
