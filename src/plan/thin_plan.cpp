#include "plan/thin_plan.h"

#include <algorithm>
#include <cmath>

namespace blockscale::plan {
namespace {

constexpr int kMinSlots = 3;
// So many in flight keep memory nearly busy, and its queues short.
constexpr int kEarlyBytes = 2 << 20;

// In nanoseconds, but for the launch. The constants were fitted to an H100's times for all plans of
// 63 products, where trusting them loses 1.3% in the mean.
double estimate(const ThinShape& shape, const DeviceFacts& device, const ThinPlan& plan) {
  const double columns = ceil_div(plan.steps, plan.split) * ThinPlan::kStepColumns;
  double bytes = 0;
  double block_bytes = 0;
  for (int i = 0; i < shape.count; ++i) {
    const auto [rows, value_bytes] = shape.weights.at(i);
    bytes += 1.0 * rows * shape.columns * value_bytes;
    block_bytes = larger(block_bytes, plan.slabs.at(i) * slab::kRows * columns * value_bytes);
  }
  // Large clusters that only just fit may not, beside those of the prior kernel.
  const int spare = plan.split > 2 ? 1 : 0;
  const bool shares_sms = plan.clusters() + spare > device.clusters[0].at(plan.split - 1);
  const double memory = bytes / 3170;
  const double block = block_bytes / (shares_sms ? 48.4 : 96.5);
  const double loading = std::cbrt(memory * memory * memory + block * block * block);
  const double converting = 0.0724 * shape.tokens * columns;
  return loading + converting + (shares_sms ? 172 : 0) + (plan.split > 1 ? 446 : 0) +
         11.2 * plan.split + 1.85 * plan.clusters() * plan.split;
}

std::optional<ThinPlan> best_plan(const ThinShape& shape, const DeviceFacts& device) {
  std::optional<ThinPlan> best;
  for (int split = 1; split <= kMaxSplit; ++split) {
    for (const int load : {1, 2, 3, 4, 6, 8}) {
      const std::optional<ThinPlan> plan = make_thin_plan(shape, device, split, load);
      if (plan && (!best || estimate(shape, device, *plan) < estimate(shape, device, *best)))
        best = plan;
    }
  }
  return best;
}

}  // namespace

std::optional<ThinPlan> make_thin_plan(const ThinShape& shape, const DeviceFacts& device, int split,
                                       int load) {
  ThinPlan plan{};
  plan.width = round_up(shape.tokens, 8);
  plan.split = split;
  plan.steps = ceil_div(shape.columns, ThinPlan::kStepColumns);
  const int steps = ceil_div(plan.steps, split);
  if (split > plan.steps || plan.width * steps > 8 * ThinPlan::kMaxSteps) return std::nullopt;
  int clusters = 0;
  int stages = 0;
  for (int i = 0; i < shape.count; ++i) {
    const auto [rows, value_bytes] = shape.weights.at(i);
    const int all_slabs = ceil_div(rows, slab::kRows);
    const int slabs = std::clamp(load / value_bytes, 1, smaller(all_slabs, ThinPlan::kMaxSlabs));
    plan.slabs.at(i) = slabs;
    plan.first_cluster.at(i) = clusters;
    clusters += ceil_div(all_slabs, slabs);
    stages = larger(stages, slabs * steps * value_bytes);
    plan.x_bytes = larger(plan.x_bytes, plan.width * steps * ThinPlan::kStepColumns * value_bytes);
    plan.inbox_bytes = larger(plan.inbox_bytes, round_up(4 * slabs, split) * 16 * plan.width * 4);
  }
  std::fill(plan.first_cluster.begin() + shape.count, plan.first_cluster.end(), clusters);
  const int room = (ThinPlan::kSharedBytes - plan.shared_bytes()) / ThinPlan::kStageBytes;
  plan.slots = std::min({room, stages, ThinPlan::kMaxSlots});
  if (plan.slots < smaller(stages, kMinSlots) || clusters > device.clusters[1].at(split - 1) ||
      (shape.max_blocks > 0 && clusters * split > shape.max_blocks)) {
    return std::nullopt;
  }
  const int blocks = larger(clusters * split, 1);
  plan.early_stages = larger((kEarlyBytes / ThinPlan::kStageBytes + blocks / 2) / blocks, 1);
  return plan;
}

std::optional<ThinPlan> plan_thin(const ThinShape& shape, const DeviceFacts& device) {
  // Ranking takes as long as a launch, and a model repeats a few shapes.
  struct Entry {
    ThinShape shape;
    DeviceFacts device;
    std::optional<ThinPlan> plan;
  };
  thread_local std::array<Entry, 31> recent{};
  const int64_t key = shape.tokens * 1021 + int64_t{shape.weights[0].rows} * 37 + shape.columns;
  Entry& entry = recent.at(key % recent.size());
  if (entry.shape != shape || entry.device != device)
    entry = {shape, device, best_plan(shape, device)};
  return entry.plan;
}

}  // namespace blockscale::plan
