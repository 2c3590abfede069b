#include "cuda/moe/sm90/kernel.cuh"

namespace blockscale::gpu::sm90 {

Kernel picking_expert_kernel() {
  return describe_kernel<
      ExpertConfig<plan::Pairing::kMxfp4Fp8, false, plan::Breadth::kBroad, true>>();
}

}  // namespace blockscale::gpu::sm90
