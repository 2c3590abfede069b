// The compiled expert kernels. Each pairing has a source file, so that they compile side by side.
#pragma once

#include "cuda/sm90/kernels.h"
#include "plan/expert_plan.h"

namespace blockscale::gpu::sm90 {

struct ExpertParams {
  CUtensorMap short_boxes;  // of x, as row_group_map() describes them
  CUtensorMap long_boxes;
  const RowSummary* summary;
  const RowTile* tiles;
  bool is_sorted_early;  // whether those and the weights are final when the kernel starts

  // The first expert's.
  const uint8_t* units;
  const float* factors;
  const slab::Footer* footer;
  int64_t weight_step;
  int weight_slabs;
  plan::ExpertShape shape;

  const float* row_scales;  // or null
  const float* block_scales;
  int scale_blocks;

  // Row r of expert e starts at out + r * out_stride + e * out_step.
  uint16_t* out;
  int64_t out_stride;
  int64_t out_step;
  int out_columns;

  bool activates;
  int channels;  // the columns beyond them are set to zero
  SwiGlu activation;
  MatrixView bias;
  GateUpOrder bias_order;
};

// Its function takes an ExpertParams.
template <plan::Pairing kPairing, bool kHasBlockScales>
Kernel expert_kernel(plan::Breadth breadth);

}  // namespace blockscale::gpu::sm90
