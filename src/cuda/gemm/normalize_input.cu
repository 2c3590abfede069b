// Normalizes a product's x, and may quantize it too. A warp takes a row, and reads it twice.
#include "cuda/device/fp8_strips.cuh"
#include "cuda/gemm/input_norm.cuh"
#include "cuda/gemm/inputs.h"

namespace blockscale::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpColumns = 32 * kChunk;

__device__ __forceinline__ void write(const MutableMatrixView& out, int64_t row, int column,
                                      const float (&values)[kChunk]) {
  store_chunk<true>(out, row, column, values);
}

__device__ __forceinline__ void write(const MutableFp8View& out, int64_t row, int column,
                                      const float (&values)[kChunk]) {
  constexpr int kLanes = 128 / kChunk;
  const float scale = input_scale(lanes_max<kLanes>(chunk_amax(values))).value;
  if (column >= out.columns) return;
  if (threadIdx.x % kLanes == 0) store_block_scale(out, row, column, scale);
  store_fp8(out, row, column, values, scale);
}

template <bool kIdeal, class Out>
__global__ void __launch_bounds__(kWarps * 32)
    normalize_rows(const MatrixView x, const InputNorm norm, const Out out) {
  if (blockIdx.x == 0) prefetch_chunk<kIdeal>(norm.weight, 0, threadIdx.x * kChunk);
  begin_kernel();
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (row >= x.rows) return;
  float inv_rms[1];
  find_inverse_rms<kIdeal>(x, row, 0, norm.eps, inv_rms);
#pragma unroll 2
  for (int first = 0; first < x.columns; first += kWarpColumns) {
    const int column = first + threadIdx.x % 32 * kChunk;
    const RawChunk<kChunk> weight = fetch_chunk<kIdeal>(norm.weight, 0, column);
    float values[kChunk];
    load_chunk<kIdeal>(x, row, column, values);
    normalize_chunk<kIdeal>(values, inv_rms[0], norm.weight, weight);
    write(out, row, column, values);
  }
}

template <class Out>
void launch_norm(const Stream& stream, const MatrixView& x, const InputNorm& norm, const Out& out) {
  const bool ideal = is_ideal(x) && is_ideal(norm.weight);
  launch(stream, ideal ? normalize_rows<true, Out> : normalize_rows<false, Out>,
         {dim3(ceil_div(x.rows, kWarps)), kWarps * 32}, x, norm, out);
}

}  // namespace

void normalize_input(const Stream& stream, const MatrixView& x, const InputNorm& norm,
                     const MutableMatrixView& out) {
  launch_norm(stream, x, norm, out);
}

void normalize_input(const Stream& stream, const MatrixView& x, const InputNorm& norm,
                     const MutableFp8View& out) {
  launch_norm(stream, x, norm, out);
}

}  // namespace blockscale::gpu
