#include "cuda/device/chunks.cuh"
#include "cuda/device/elementwise.cuh"
#include "cuda/gemm/zero_rows.h"

namespace blockscale::gpu {
namespace {

constexpr int kValues = 8;

__global__ void __launch_bounds__(kFlatThreads)
    zero_kernel(const Groups groups, Items items, const MutableMatrixView out) {
  begin_kernel();
  const int first = groups.clamped(0);
  uint32_t end = 0;
  for (int i = static_cast<int>(threadIdx.x); i <= groups.count; i += kFlatThreads)
    end = larger<uint32_t>(end, groups.clamped(i));
  const int used = static_cast<int>(block_max(end)) - first;
  items.count = uint64_t{items.per_row} * (groups.tokens - used);
  for_each_item(items, [&](int64_t row, int64_t position) {
    const float zeros[kValues] = {};
    store_chunk<false>(out, row < first ? row : row + used, position * kValues, zeros);
  });
}

}  // namespace

void zero_unused_rows(const Stream& stream, const Groups& groups, const MutableMatrixView& out) {
  const Items items(out.rows, ceil_div(out.columns, kValues));
  launch(stream, zero_kernel, flat_grid(static_cast<int64_t>(items.count), stream.info().sms),
         groups, items, out);
}

}  // namespace blockscale::gpu
