#include "cuda/sm90/experts.cuh"

namespace blockscale::gpu::sm90 {

template Kernel expert_kernel<plan::Pairing::kNvfp4Bf16, false>(plan::Breadth);

}  // namespace blockscale::gpu::sm90
