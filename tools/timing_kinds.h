// How the tuning tools name a problem: "KIND G M N K".
#pragma once

#include <istream>
#include <map>
#include <string>

#include "plan/linear_plan.h"

namespace blockscale::plan {

// Fails the stream for an unknown kind.
inline LinearShape read_shape(std::istream& fields, std::string& kind) {
  static const std::map<std::string, Pairing> pairings = {
      {"nvfp4", Pairing::kNvfp4Bf16},    {"mxfp4", Pairing::kMxfp4Bf16},
      {"mxfp4-fp8", Pairing::kMxfp4Fp8}, {"mxfp4-coarse", Pairing::kMxfp4Fp8},
      {"fp8", Pairing::kFp8Fp8},         {"bf16", Pairing::kBf16Bf16},
      {"fp8-rows", Pairing::kRowFp8Fp8}, {"fp8-fine", Pairing::kFineFp8Fp8},
      {"fp8-bf16", Pairing::kFp8Bf16}};
  LinearShape shape{0, 0, 0, true, false, 0};
  fields >> kind >> shape.groups >> shape.tokens >> shape.rows >> shape.columns;
  if (!pairings.contains(kind)) fields.setstate(std::ios::failbit);
  if (!fields) return shape;
  shape.pairing = pairings.at(kind);
  shape.has_coarse_scales = kind == "mxfp4-coarse";
  shape.expected_tokens = shape.tokens;
  return shape;
}

}  // namespace blockscale::plan
