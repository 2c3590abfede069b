// What the host side and the device side of thin expert layers share.
#pragma once

#include "cuda/moe/sm90/params.h"
#include "plan/thin_moe_plan.h"

namespace blockscale::gpu::sm90::thin_experts {

// Arrays of two have the routed experts' entry first, then the shared expert's.
struct Params {
  CUtensorMap shared_map;  // by row_pair_map(), if the shared expert is FP8
  Fp8View shared_fp8;
  GateUpOrder shared_order;
  ExpertWeights packed[2];
  uint32_t slab_reciprocal;  // 2^32 over a routed gate_up's slabs, rounded up
  plan::ThinMoeLaunch launch;
  int early_stages;
  int late_stages;

  int tokens;
  int top_k;
  int experts;
  Routing routing;
  RouteArguments router;  // without logits if the routing is given
  IdView ids;             // without data if the kernels choose

  MatrixView x;
  MutableMatrixView h[2];
  MutableMatrixView out;
  SwiGlu activation;

  BS_INLINE bool is_shared_fp8() const { return shared_fp8.codes != nullptr; }
};

void launch_gate_up(const Stream& stream, const Params& params);
void launch_down(const Stream& stream, const Params& params);

}  // namespace blockscale::gpu::sm90::thin_experts
