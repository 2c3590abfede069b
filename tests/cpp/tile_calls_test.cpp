// The GPU suite's table of products keeps up with the tiles and the cost model.
#include "tile_calls.h"

#include <gtest/gtest.h>

#include <fstream>
#include <set>
#include <sstream>

namespace blockscale::plan {
namespace {

constexpr const char* kRemedy = "; run find_tile_calls > " BS_TILE_CALLS;

TEST(TileCalls, PickThePlansThatTheyNameAndEveryTile) {
  std::ifstream table(BS_TILE_CALLS);
  ASSERT_TRUE(table.is_open()) << BS_TILE_CALLS;
  std::set<std::pair<Pairing, int>> reached;
  std::set<std::string> portable;
  for (std::string line; std::getline(table, line);) {
    if (line.starts_with('#')) continue;
    std::istringstream fields(line);
    std::string kind;
    std::string name;
    const LinearShape shape = read_call(fields, kind);
    ASSERT_TRUE(fields >> name) << line;
    if (name.starts_with("portable-")) {
      EXPECT_EQ(portable_name(kind, portable_tile(shape)), name) << line << kRemedy;
      portable.insert(name);
      continue;
    }
    const LinearPlan plan = plan_linear(shape, kH100);
    EXPECT_EQ(call_name(kind, shape.pairing, plan), name) << line << kRemedy;
    reached.emplace(shape.pairing, plan.tile);
  }
  for (int number = 0; number < kPairingCount; ++number) {
    const auto pairing = static_cast<Pairing>(number);
    for (int tile = 0; tile < std::ssize(tiles(pairing)); ++tile) {
      EXPECT_TRUE(reached.contains({pairing, tile}))
          << "no call picks " << tile_name(pairing, tile) << " of pairing "
          << static_cast<int>(pairing) << kRemedy;
    }
  }
  for (int tile = 0; tile < std::ssize(kPortableTiles); ++tile) {
    for (const char* kind : {"nvfp4", "mxfp4"}) {
      const std::string name = portable_name(kind, tile);
      EXPECT_TRUE(portable.contains(name)) << "no call picks " << name << kRemedy;
    }
  }
}

}  // namespace
}  // namespace blockscale::plan
