#include "cuda/common/elementwise.cuh"
#include "cuda/common/pairs.cuh"
#include "cuda/common/widen.h"

namespace blockscale::gpu {
namespace {

using gpu::load_values;

__device__ __forceinline__ void load_values(const QuantizedView& x, int64_t row, int64_t column,
                                            float (&values)[8]) {
  const float scale = load_block_scale(x, row, column);
  BS_UNROLL
  for (int i = 0; i < 8; ++i) {
    values[i] = e2m1_to_float(code_byte(x, row, column / 2 + i / 2) >> i % 2 * 4) * scale;
  }
}

template <class View>
__global__ void __launch_bounds__(kFlatThreads) widen_kernel(const View x, uint4* out) {
  begin_kernel();
  const int64_t chunks = x.columns / 8;
  for_each_item(x.rows, chunks, [&](int64_t row, int64_t chunk) {
    float v[8];
    load_values(x, row, chunk * 8, v);
    out[row * chunks + chunk] = {bf16_pair(v[0], v[1]), bf16_pair(v[2], v[3]),
                                 bf16_pair(v[4], v[5]), bf16_pair(v[6], v[7])};
  });
}

template <class View>
void launch_widen(const Stream& stream, const View& x, void* out) {
  launch(stream, widen_kernel<View>, flat_grid(x.rows * x.columns / 8), x,
         static_cast<uint4*>(out));
}

}  // namespace

void widen(const Stream& stream, const MatrixView& x, void* out) { launch_widen(stream, x, out); }
void widen(const Stream& stream, const QuantizedView& x, void* out) {
  launch_widen(stream, x, out);
}

}  // namespace blockscale::gpu
