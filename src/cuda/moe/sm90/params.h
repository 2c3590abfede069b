// What the expert kernel's host side and device side share. Each pairing has a source file, so that
// they compile side by side.
#pragma once

#include "cuda/runtime/launch.h"
#include "plan/expert_plan.h"

namespace blockscale::gpu::sm90 {

inline constexpr int kLongBoxRows = 64;
inline constexpr int kSlabFactorBytes = slab::kRows * sizeof(float);

// The first expert's, and the step to the next.
struct ExpertWeights {
  const uint8_t* units;
  const char* factors;
  const char* footer;
  int64_t step;
  int slabs;
  int slab_bytes;
};

inline ExpertWeights describe_weights(const PackedView& weight, int64_t step) {
  const slab::Layout layout(weight);
  return {.units = weight.bytes,
          .factors = reinterpret_cast<const char*>(slab::row_factors(weight).data),
          .footer = reinterpret_cast<const char*>(slab::footer(weight)),
          .step = step,
          .slabs = static_cast<int>(layout.slabs),
          .slab_bytes = static_cast<int>(layout.units * layout.unit_bytes)};
}

struct Fp8ExpertWeights {
  CUtensorMap map;  // by row_pair_stack_map()
  Fp8View first;
  Steps steps;
  GateUpOrder order;
};

struct ExpertParams {
  // Of x, by row_octet_map(): one for each split; or if broad, one of short and one of long boxes.
  CUtensorMap boxes[3];
  const RowSummary* summary;
  const RowTile* tiles;
  int last_tile;          // that there is room for
  bool is_sorted_early;   // whether those and the weights are final when the kernel starts
  ExpertWeights weights;  // of FP8 ones, only the slabs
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
  ActivationKind activation_kind;
  int row_pairs;  // of the weight; the columns beyond theirs are set to zero
  SwiGlu activation;
  MatrixView bias;
  GateUpOrder bias_order;

  // For a kernel that picks its rows, in place of the boxes.
  const uint8_t* x;
  const uint16_t* row_tokens;
  uint32_t last_token;

  Fp8ExpertWeights fp8;
};

// Its function takes an ExpertParams.
template <plan::Pairing kPairing, bool kHasBlockScales>
Kernel expert_kernel(plan::Breadth breadth);

// The broad one for MXFP4 and FP8 without block scales, but it picks its rows of x.
Kernel picking_expert_kernel();

}  // namespace blockscale::gpu::sm90
