#include "cuda/moe/sm90/kernel.cuh"

namespace blockscale::gpu::sm90 {

template Kernel expert_kernel<plan::Pairing::kNvfp4Bf16, false>(plan::Breadth);

}  // namespace blockscale::gpu::sm90
