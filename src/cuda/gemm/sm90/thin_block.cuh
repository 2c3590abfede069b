// The thin kernel's parameters, a block's part of them, and its shared memory.
#pragma once

#include "core/gemm/linear.h"
#include "core/shared_tile.h"
#include "cuda/sm90/consumer.cuh"
#include "cuda/sm90/ring.cuh"
#include "plan/thin_plan.h"

namespace blockscale::gpu::sm90 {

using plan::ThinPlan;
using ThinPosition = RingPosition<ThinPlan::kMaxSlots>;

inline constexpr int kThinWorkers = 2 * kWarpgroupThreads;
inline constexpr int kScaleColumns = 128;
inline constexpr int kMaxScaleBlocks = ThinPlan::kMaxSteps * ThinPlan::kStepColumns / kScaleColumns;

struct ThinWeight {
  CUtensorMap values;
  Epilogue epilogue;
  const void* scales;  // null for bfloat16
  int64_t scale_row_stride;
  int64_t scale_column_stride;
  ScaleType scale_type;
};

struct ThinParams {
  MatrixView x;
  InputNorm norm;
  ThinPlan plan;
  plan::Exchange exchange;
  int token_shift;  // rounds their number up to a power of two
  bool constant_weights;
  ThinWeight weights[kMaxProducts];
};

struct ThinHeader {
  float x_scales[kMaxScaleBlocks * 8];  // [block of columns][token]; 16 tokens fit half as many
  float weight_scales[ThinPlan::kMaxSlabs][kMaxScaleBlocks];
  float inv_rms[ThinPlan::kMaxTokens];
  Ring<ThinPlan::kMaxSlots> ring;
  uint64_t has_sums;
  uint64_t has_begun;  // the prior kernel has ended
};
static_assert(sizeof(ThinHeader) <= ThinPlan::kHeaderBytes);

// The grid is (split, clusters).
struct ThinBlock {
  static constexpr int kBoxBytes = slab::kRows * shared_tile::kRowBytes;
  static_assert(ThinPlan::kStageBytes == 2 * kBoxBytes);

  const ThinWeight* weight;
  bool is_fp8;
  int first_row;
  int slabs;
  int first_column;
  int scale_blocks;
  int stages;  // of a slab

  ThinHeader* header;
  uint8_t* slots;
  uint8_t* x;     // boxes of 128 bytes of each token, two for a stage
  float4* inbox;  // [owned pieces][split][octets of tokens][lanes]

  __device__ ThinBlock(const ThinParams& params, uint8_t* memory) {
    const ThinPlan& plan = params.plan;
    const int cluster = blockIdx.y;
    int number = 0;
    BS_UNROLL
    for (int i = 1; i < kMaxProducts; ++i) number += cluster >= plan.first_cluster[i];
    weight = &params.weights[number];
    is_fp8 = weight->scales != nullptr;
    first_row = (cluster - plan.first_cluster[number]) * plan.slabs[number] * slab::kRows;
    const int rows = static_cast<int>(weight->epilogue.out.columns) - first_row;
    slabs = smaller(plan.slabs[number], ceil_div(rows, slab::kRows));
    const plan::StageRange steps = plan.step_range(blockIdx.x);
    first_column = steps.begin * ThinPlan::kStepColumns;
    scale_blocks = (steps.end - steps.begin) * (ThinPlan::kStepColumns / kScaleColumns);
    stages = is_fp8 ? scale_blocks / 2 : scale_blocks;

    header = reinterpret_cast<ThinHeader*>(memory);
    slots = memory + ThinPlan::kHeaderBytes;
    x = slots + plan.slots * ThinPlan::kStageBytes;
    inbox = reinterpret_cast<float4*>(x + plan.x_bytes);
  }

  // A piece is a warp's 16 rows of a slab. The ranks take turns in adding them up.
  __device__ int owned_pieces(const plan::Exchange& exchange) const {
    return exchange.over_split(4 * slabs + exchange.split - 1 - blockIdx.x);
  }
};

}  // namespace blockscale::gpu::sm90
