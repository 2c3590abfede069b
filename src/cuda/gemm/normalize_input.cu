// Normalizes a product's x. A warp takes a row, and reads it twice.
#include "cuda/gemm/input_norm.cuh"
#include "cuda/gemm/inputs.h"

namespace blockscale::gpu {
namespace {

constexpr int kWarps = 4;

template <bool kIdeal>
__global__ void __launch_bounds__(kWarps * 32)
    normalize_rows(const MatrixView x, const InputNorm norm, const MutableMatrixView out) {
  begin_kernel();
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (row >= x.rows) return;
  float inv_rms[1];
  find_inverse_rms<kIdeal>(x, row, 0, norm.eps, inv_rms);
#pragma unroll 2
  for (int column = threadIdx.x % 32 * kChunk; column < x.columns; column += 32 * kChunk) {
    const RawChunk<kChunk> weight = fetch_chunk<kIdeal>(norm.weight, 0, column);
    float values[kChunk];
    load_chunk<kIdeal>(x, row, column, values);
    normalize_chunk<kIdeal>(values, inv_rms[0], norm.weight, weight);
    store_chunk<true>(out, row, column, values);
  }
}

}  // namespace

void normalize_input(const Stream& stream, const MatrixView& x, const InputNorm& norm,
                     const MutableMatrixView& out) {
  launch(stream,
         is_ideal(x) && is_ideal(norm.weight) ? normalize_rows<true> : normalize_rows<false>,
         {dim3(ceil_div(x.rows, kWarps)), kWarps * 32}, x, norm, out);
}

}  // namespace blockscale::gpu
