// The fused expert kernel's schedules, and the layer's chunks and workspace.
#include "plan/expert_plan.h"

#include <gtest/gtest.h>

#include <vector>

#include "core/moe/layer.h"

namespace blockscale::plan {
namespace {

std::vector<ExpertKernel> all_kernels() {
  std::vector<ExpertKernel> kernels;
  for (const Breadth breadth : {Breadth::kNarrow, Breadth::kBroad}) {
    for (const Pairing pairing : {Pairing::kNvfp4Bf16, Pairing::kMxfp4Bf16, Pairing::kMxfp4Fp8})
      kernels.push_back({pairing, false, breadth});
    kernels.push_back({Pairing::kMxfp4Fp8, true, breadth});
    kernels.push_back({Pairing::kFp8Fp8, false, breadth});
    kernels.push_back({Pairing::kFp8Fp8, true, breadth});
  }
  return kernels;
}

// As a warp's lanes choose.
ExpertSchedule choose(const ExpertKernel& kernel, const ExpertShape& shape,
                      const RowSummary& summary) {
  const auto cost = [&](const ExpertSchedule& each) {
    return ScheduleCost(shape, each).of(summary);
  };
  ExpertSchedule best = candidate_schedule(kernel, shape, 0);
  for (int lane = 1; lane < 32; ++lane) {
    const ExpertSchedule other = candidate_schedule(kernel, shape, lane);
    if (cost(other) < cost(best)) best = other;
  }
  return best;
}

void expect_fit(const ExpertKernel& kernel, const ExpertShape& shape, const RowSummary& summary) {
  const ExpertSchedule schedule = choose(kernel, shape, summary);
  EXPECT_GE(schedule.rows, summary.widest);
  EXPECT_GE(schedule.slots, 3);
  EXPECT_LE(schedule.slots * schedule.stage_bytes + kernel.warpgroups() * schedule.inbox_bytes(),
            kernel.ring_bytes());
  EXPECT_GE(schedule.slab_tiles * kernel.warpgroups() / schedule.split(), shape.slabs);
  EXPECT_EQ(schedule.stages, ceil_div(shape.units, kExpertBlockUnits * schedule.split()));
  EXPECT_TRUE(shape.may_split || schedule.split() == 1);
}

TEST(ExpertPlan, EveryTileHasAScheduleThatFits) {
  for (const ExpertKernel& kernel : all_kernels()) {
    for (int widest = 0; widest <= kernel.most_rows(); ++widest) {
      for (const int tiles : {0, 1, 6, 300, 12000}) {
        expect_fit(kernel, {64, 128, 132, true}, {0, tiles, widest});
        expect_fit(kernel, {45, 9, 3, true}, {0, tiles, widest});
        expect_fit(kernel, {8, 90, 132, false}, {0, tiles, widest});
      }
    }
  }
}

TEST(ExpertPlan, OneTokenSplitsOnlyALongK) {
  const ExpertKernel kernel{Pairing::kMxfp4Fp8, false, Breadth::kNarrow};
  EXPECT_EQ(choose(kernel, {64, 128, 132, true}, {6, 6, 1}).split(), 4);
  EXPECT_EQ(choose(kernel, {64, 8, 132, true}, {6, 6, 1}).split(), 1);
}

TEST(ExpertWorkspace, ItsPartsAreAlignedAndWithinItsSize) {
  for (const int64_t rows : {0, 1, 77}) {
    const RowSizes sizes(464, 80, ExpertWorkspace::kMostMiddleBytes);
    std::vector<uint8_t> memory(ExpertWorkspace::most_bytes(464, 80, rows) + 1);
    const ExpertWorkspace parts(&memory[1], sizes, rows);
    EXPECT_TRUE(is_aligned(parts.outer, 128) && is_aligned(parts.middle, 128) &&
                is_aligned(parts.inner, 128));
    EXPECT_LE(parts.inner + (rows + ExpertWorkspace::kSpareRows) * sizes.inner, &memory.back() + 1);
  }
}

TEST(ExpertChunks, CoverEachMaskedRowOnceWithinTheLimit) {
  constexpr int kExperts = 5;
  constexpr int kTokens = 7;
  const std::vector<std::int32_t> counts = {7, 0, 3, 99, -1};
  std::vector<float> visits(std::size_t{kExperts} * kTokens);
  const MutableMatrixView out{visits.data(), DType::kFloat32, kTokens, 1, 1};
  const MoeProblem problem{.experts = {},
                           .source = {.experts = kExperts,
                                      .tokens = kTokens,
                                      .is_masked = true,
                                      .counts = counts.data()},
                           .x = read_only(out),
                           .out = out,
                           .out_step = kTokens};
  const std::vector<int> limits = {1, 3, 7, 15, 35};
  for (const int limit : limits) {
    for_each_chunk(problem, limit, [&](const MoeProblem& chunk) {
      EXPECT_LE(chunk.source.rows(), limit);
      for (int64_t e = 0; e < chunk.source.experts; ++e) {
        for (int row = 0; row < chunk.source.count(static_cast<int>(e)); ++row)
          ++static_cast<float*>(chunk.out.data)[e * kTokens + row];
      }
    });
  }
  for (int i = 0; i < kExperts * kTokens; ++i)
    EXPECT_EQ(visits[i], i % kTokens < counts[i / kTokens] ? limits.size() : 0) << i;
}

}  // namespace
}  // namespace blockscale::plan
