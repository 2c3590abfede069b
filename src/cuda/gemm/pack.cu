// Packing into core/gemm/slab_layout.h's layout, and back.
#include "core/gemm/pack.h"
#include "core/gemm/slab_e4m3.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/runtime/scratch.h"

namespace blockscale::gpu {
namespace {

using Position = unsigned long long;  // atomicMin's type
constexpr Position kNoPosition = ~Position{0};

__global__ void __launch_bounds__(kFlatThreads)
    find_kernel(const QuantizedView weight, InputFormat input_format, Position* first) {
  begin_kernel();
  const int64_t per_row = checks_per_row(weight);
  for_each_item({weight.rows, per_row}, [&](int64_t row, int64_t position) {
    if (!passes_check(weight, input_format, row, position))
      atomicMin(first, row * per_row + position);
  });
}

// Fills in all but the units.
__global__ void __launch_bounds__(kFlatThreads)
    survey_kernel(const QuantizedView weight, const MutablePackedView out) {
  begin_kernel();
  const bool is_e4m3 = out.input_format == InputFormat::kFp8;
  for_each_item({slab::Layout(out).slabs * slab::kRows, 1}, [&](int64_t row, int64_t) {
    float factor = row < weight.rows ? load(weight.global_scale, row) : 0;
    if (is_e4m3) {
      const RowRange range = row < weight.rows ? row_range(weight, row) : RowRange{};
      factor *= range.power();
      slab::e4m3::top_bytes(out)[row] = static_cast<uint8_t>(range.top);
      if (slab::e4m3::is_extreme_row(range)) slab::footer(out)->is_extreme = 1;
    }
    slab::row_factors(out).data[row] = factor;
  });
  if (is_e4m3) return;
  for_each_item({weight.rows, block_of(weight.format, weight.columns)},
                [&](int64_t row, int64_t block) {
                  if (slab::is_extreme_block(weight, row, block)) slab::footer(out)->is_extreme = 1;
                });
}

// Calls visit(the unit, its slab, its number in the slab, a thread) for this thread's share.
template <class Unit, Access kAccess, class Visit>
__device__ __forceinline__ void for_each_share(const BasicPackedView<kAccess>& weight,
                                               Visit visit) {
  const slab::Layout layout(weight);
  auto* units = reinterpret_cast<Pointer<kAccess, Unit>>(weight.bytes);
  for_each_item({layout.slabs, layout.units * slab::kThreads}, [&](int64_t slab, int64_t item) {
    const int64_t unit = item / slab::kThreads;
    visit(units[slab * layout.units + unit], slab, unit, static_cast<int>(item % slab::kThreads));
  });
}

template <class Unit>
__global__ void __launch_bounds__(kFlatThreads)
    pack_kernel(const QuantizedView weight, const MutablePackedView out) {
  begin_kernel();
  for_each_share<Unit>(out, [&](Unit& packed, int64_t slab, int64_t unit, int thread) {
    if constexpr (std::is_same_v<Unit, slab::E4m3Unit>) {
      slab::e4m3::pack_thread(weight, slab::e4m3::top_bytes(out), slab, unit, thread, packed);
    } else {
      slab::pack_thread(weight, slab, unit, thread, slab::footer(out)->is_extreme != 0, packed);
    }
  });
}

template <class Unit>
__global__ void __launch_bounds__(kFlatThreads)
    unpack_kernel(const PackedView weight, const MutableQuantizedView out) {
  constexpr bool kIsE4m3 = std::is_same_v<Unit, slab::E4m3Unit>;
  begin_kernel();
  for_each_share<Unit>(weight, [&](const Unit& packed, int64_t slab, int64_t unit, int thread) {
    if constexpr (std::is_same_v<Unit, slab::E4m3Unit>) {
      slab::e4m3::unpack_thread(packed, slab::e4m3::top_bytes(weight), slab, unit, thread, out);
    } else {
      slab::unpack_thread(packed, slab, unit, thread, slab::footer(weight)->is_extreme != 0, out);
    }
  });
  for_each_item({weight.rows, 1}, [&](int64_t row, int64_t) {
    const float power = kIsE4m3 ? RowRange{0, slab::e4m3::top_bytes(weight)[row]}.power() : 1;
    out.global_scale.data[row * out.global_scale.stride] =
        load(slab::row_factors(weight), row) / power;
  });
}

Grid unit_grid(const PackedView& weight) {
  const slab::Layout layout(weight);
  return flat_grid(layout.slabs * layout.units * slab::kThreads);
}

}  // namespace

std::optional<int64_t> run(const Target& target, const PackCheckProblem& problem) {
  const auto& [weight, input_format] = problem;
  const Stream stream(target.context);
  const Scratch scratch(target.context, stream, sizeof(Position));
  auto* result = scratch.as<Position>();
  Position first = kNoPosition;
  constexpr const char* kAction = "checking a weight's scales";
  check(cudaMemsetAsync(result, 0xFF, sizeof first, stream.handle()), kAction);
  launch(stream, find_kernel, flat_grid(weight.rows * checks_per_row(weight)), weight, input_format,
         result);
  check(cudaMemcpyAsync(&first, result, sizeof first, cudaMemcpyDeviceToHost, stream.handle()),
        kAction);
  check(cudaStreamSynchronize(stream.handle()), kAction);
  if (first == kNoPosition) return std::nullopt;
  return static_cast<int64_t>(first);
}

void run(const Target& target, const PackProblem& problem) {
  const QuantizedView& weight = problem.weight;
  const MutablePackedView& out = problem.out;
  const Stream stream(target.context);
  // The gap before the footer is zeroed too, so that equal weights pack to equal bytes.
  const slab::Layout layout(out);
  check(cudaMemsetAsync(out.bytes + layout.factor_offset(), 0,
                        layout.bytes - layout.factor_offset(), stream.handle()),
        "packing");
  launch(stream, survey_kernel, flat_grid(weight.rows * checks_per_row(weight)), weight, out);
  slab::with_unit_type(read_only(out), [&]<class Unit>() {
    launch(stream, pack_kernel<Unit>, unit_grid(read_only(out)), weight, out);
  });
}

void run(const Target& target, const UnpackProblem& problem) {
  slab::with_unit_type(problem.weight, [&]<class Unit>() {
    launch(Stream(target.context), unpack_kernel<Unit>, unit_grid(problem.weight), problem.weight,
           problem.out);
  });
}

}  // namespace blockscale::gpu
