// Chooses each token's experts from the router's logits.
#pragma once

#include <cstdint>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

// Of a router, and of the experts on one device.
inline constexpr std::int64_t kMaxExperts = 4096;
inline constexpr std::int64_t kMaxTopK = 1024;

enum class Score : std::uint8_t { kSqrtSoftplus, kSigmoid, kSoftmax };

// What a group of experts ranks as: the sum of its two best, or its best.
enum class GroupScore : std::uint8_t { kTop2, kMax };

enum class IdType : std::uint8_t { kInt32, kInt64 };

constexpr int id_bytes(IdType type) { return type == IdType::kInt64 ? 8 : 4; }

// [T, top_k] numbers of experts, with contiguous rows.
struct IdView {
  const void* data = nullptr;
  IdType type = IdType::kInt32;
  std::int64_t row_stride = 0;
};

struct RouteArguments {
  MatrixView logits;  // [T, E]
  std::int64_t top_k = 0;
  Score score = Score::kSqrtSoftplus;
  float* weights = nullptr;  // the results, both a contiguous [T, top_k]
  std::int32_t* ids = nullptr;
  MatrixView bias = {};  // [1, E], added to the scores for the choice only; or no data
  bool normalize = true;
  float scale = 1;
  // The choice is among this many of `groups` equal runs of experts: the best by `group_score`.
  std::int64_t kept_groups = 1;
  std::int64_t groups = 1;
  // If it has data, it is the choice. An expert that does not exist gets weight 0.
  IdView given_ids = {};
  GroupScore group_score = GroupScore::kTop2;
};

// The best expert comes first. Ties go to the lower expert, and NaN ranks last.
void route(const Context& context, const RouteArguments& arguments);

}  // namespace blockscale
