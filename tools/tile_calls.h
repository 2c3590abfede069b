// A line of tests/python/data/tile_calls.txt: "KIND G M N K NUM_SMS BATCH_INVARIANT NAME". It
// stands for a product with a bfloat16 result, and is named after the plan that it was chosen for.
#pragma once

#include <istream>
#include <string>

#include "plan/portable_plan.h"
#include "timing_kinds.h"

namespace blockscale::plan {

// What src/cuda/gemm/linear.cpp makes of such a call, as far as the tile and the split depend on
// it.
inline LinearShape read_call(std::istream& fields, std::string& kind) {
  LinearShape shape = read_shape(fields, kind);
  fields >> shape.max_blocks >> shape.batch_invariant;
  shape.can_stage = shape.rows % 8 == 0;
  return shape;
}

// The number is the one in the kernel's own name.
inline std::string tile_name(Pairing pairing, int tile) {
  const Tile& size = tiles(pairing)[tile];
  return "tile" + std::to_string(tile) + "-" + std::to_string(size.tokens) + "x" +
         std::to_string(size.rows());
}

inline std::string call_name(const std::string& kind, Pairing pairing, const LinearPlan& plan) {
  const int split = plan.schedule.split;
  return kind + "-" + tile_name(pairing, plan.tile) +
         (split > 1 ? "-split" + std::to_string(split) : "");
}

// Under backend="portable", for FP4 weights and a bfloat16 x.
inline int portable_tile(const LinearShape& shape) {
  return choose_portable_tile({{shape.grouping, shape.groups, static_cast<int>(shape.tokens)},
                               shape.rows,
                               shape.columns,
                               shape.max_blocks,
                               shape.batch_invariant});
}

inline std::string portable_name(const std::string& kind, int tile) {
  const PortableTile& size = kPortableTiles.at(tile);
  return "portable-" + kind + "-tile" + std::to_string(tile) + "-" + std::to_string(size.tokens) +
         "x" + std::to_string(size.rows);
}

}  // namespace blockscale::plan
