#include "cuda/moe/sm90/kernel.cuh"

namespace blockscale::gpu::sm90 {

template Kernel expert_kernel<plan::Pairing::kFp8Fp8, true>(plan::Breadth);

}  // namespace blockscale::gpu::sm90
