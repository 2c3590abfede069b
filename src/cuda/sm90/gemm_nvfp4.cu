#include "cuda/sm90/gemm.cuh"

namespace blockscale::gpu::sm90 {

const KernelTable& nvfp4_kernels() { return kernel_table<Format::kNvfp4>(); }

}  // namespace blockscale::gpu::sm90
