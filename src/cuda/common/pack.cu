// Packing into core/slab_layout.h's layout, and back.
#include "core/packable.h"
#include "core/slab_layout.h"
#include "cuda/backend.h"
#include "cuda/common/elementwise.cuh"
#include "cuda/runtime/scratch.h"

namespace blockscale::gpu {
namespace {

using Position = unsigned long long;  // atomicMin's type
constexpr Position kNoPosition = ~Position{0};

__global__ void __launch_bounds__(kFlatThreads)
    find_kernel(const QuantizedView weight, Position* first) {
  begin_kernel();
  const int64_t per_row = scales_per_row(weight);
  for_each_item({weight.rows, per_row}, [&](int64_t row, int64_t position) {
    if (!is_packable_scale(weight, row, position)) atomicMin(first, row * per_row + position);
  });
}

__global__ void __launch_bounds__(kFlatThreads)
    mark_wide(const QuantizedView weight, slab::Footer* footer) {
  begin_kernel();
  for_each_item({weight.rows, block_of(weight.format, weight.columns)},
                [&](int64_t row, int64_t block) {
                  if (slab::is_wide_block(weight, row, block)) footer->is_wide = 1;
                });
}

template <Format kFormat>
__global__ void __launch_bounds__(kFlatThreads)
    pack_kernel(const QuantizedView weight, const MutablePackedView out) {
  begin_kernel();
  const slab::Layout layout(kFormat, weight.rows, weight.columns);
  auto* units = reinterpret_cast<slab::Unit<kFormat>*>(out.bytes);
  for_each_item({layout.slabs, layout.units * slab::kThreads}, [&](int64_t slab, int64_t item) {
    const int64_t unit = item / slab::kThreads;
    slab::pack_thread(weight, slab, unit, static_cast<int>(item % slab::kThreads),
                      slab::footer(out)->is_wide != 0, units[slab * layout.units + unit]);
  });
  for_each_item({layout.slabs * slab::kRows, 1}, [&](int64_t row, int64_t) {
    slab::global_scales(out).data[row] = row < weight.rows ? load(weight.global_scale, row) : 0;
  });
}

template <Format kFormat>
__global__ void __launch_bounds__(kFlatThreads)
    unpack_kernel(const PackedView weight, const MutableQuantizedView out) {
  begin_kernel();
  const slab::Layout layout(kFormat, weight.rows, weight.columns);
  const auto* units = reinterpret_cast<const slab::Unit<kFormat>*>(weight.bytes);
  for_each_item({layout.slabs, layout.units * slab::kThreads}, [&](int64_t slab, int64_t item) {
    const int64_t unit = item / slab::kThreads;
    slab::unpack_thread(units[slab * layout.units + unit], slab, unit,
                        static_cast<int>(item % slab::kThreads), slab::footer(weight)->is_wide != 0,
                        out);
  });
  for_each_item({weight.rows, 1}, [&](int64_t row, int64_t) {
    out.global_scale.data[row * out.global_scale.stride] = load(slab::global_scales(weight), row);
  });
}

Grid unit_grid(const PackedView& weight) {
  const slab::Layout layout(weight.format, weight.rows, weight.columns);
  return flat_grid(layout.slabs * layout.units * slab::kThreads);
}

}  // namespace

std::optional<int64_t> find_unpackable_scale(const Context& context, const QuantizedView& weight) {
  const Stream stream(context);
  const Scratch scratch(context, stream, sizeof(Position));
  auto* result = scratch.as<Position>();
  Position first = kNoPosition;
  constexpr const char* kAction = "checking a weight's scales";
  check(cudaMemsetAsync(result, 0xFF, sizeof first, stream.handle()), kAction);
  launch(stream, find_kernel, flat_grid(weight.rows * scales_per_row(weight)), weight, result);
  check(cudaMemcpyAsync(&first, result, sizeof first, cudaMemcpyDeviceToHost, stream.handle()),
        kAction);
  check(cudaStreamSynchronize(stream.handle()), kAction);
  if (first == kNoPosition) return std::nullopt;
  return static_cast<int64_t>(first);
}

void pack(const Context& context, const QuantizedView& weight, const MutablePackedView& out) {
  const Stream stream(context);
  check(cudaMemsetAsync(slab::footer(out), 0, sizeof(slab::Footer), stream.handle()), "packing");
  launch(stream, mark_wide, flat_grid(weight.rows * scales_per_row(weight)), weight,
         slab::footer(out));
  launch(
      stream,
      weight.format == Format::kNvfp4 ? pack_kernel<Format::kNvfp4> : pack_kernel<Format::kMxfp4>,
      unit_grid(read_only(out)), weight, out);
}

void unpack(const Context& context, const PackedView& weight, const MutableQuantizedView& out) {
  launch(Stream(context),
         weight.format == Format::kNvfp4 ? unpack_kernel<Format::kNvfp4>
                                         : unpack_kernel<Format::kMxfp4>,
         unit_grid(weight), weight, out);
}

}  // namespace blockscale::gpu
