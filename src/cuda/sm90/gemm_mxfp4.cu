#include "cuda/sm90/gemm.cuh"

namespace blockscale::gpu::sm90 {

const KernelTable& mxfp4_kernels() { return kernel_table<Format::kMxfp4>(); }

}  // namespace blockscale::gpu::sm90
