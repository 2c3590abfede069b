#include "cuda/gemm/sm90/kernel.cuh"

namespace blockscale::gpu::sm90 {

template std::span<const Kernel> kernels<plan::Pairing::kFp8Bf16>();

}  // namespace blockscale::gpu::sm90
