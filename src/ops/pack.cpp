#include "blockscale/pack.h"

#include "core/gemm/cpu_layout.h"
#include "core/gemm/pack.h"
#include "core/gemm/slab_layout.h"
#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale {

int64_t packed_bytes(DeviceType device_type, Format format, int64_t rows, int64_t columns) {
  Checks("pack", {}).shape("w", format, rows, columns);
  return device_type == DeviceType::kCuda ? slab::Layout(PackedView{format, rows, columns}).bytes
                                          : cpu::Layout(format, rows, columns).bytes;
}

void check_packable(const Context& context, const QuantizedView& weight, InputFormat input_format) {
  const Checks checks("pack", context);
  checks.view("w", weight);
  checks.packed_for("w", weight.format, input_format);
  if (weight.rows == 0) return;
  const std::optional<int64_t> found = dispatch(context, PackCheckProblem{weight, input_format});
  if (!found) return;
  const int64_t row = *found / checks_per_row(weight);
  const int64_t position = *found % checks_per_row(weight);
  const int64_t blocks = block_of(weight.format, weight.columns);
  checks.require(
      position <= blocks,
      "input_format 'fp8' needs rows that E4M3 holds exactly, got block scales that span "
      "more than 2^",
      kLargestE4m3Span, ", or times the global scale leave float32, in row ", row);
  checks.require(position < blocks, "global scales must be finite, got NaN or infinity in row ",
                 row);
  checks.require(false, with_format(weight.format, []<class F>(F) { return F::kScaleFault; }),
                 " in row ", row, ", block ", position);
}

void pack(const Context& context, const QuantizedView& weight, const MutablePackedView& out) {
  const Checks checks("pack", context);
  checks.view("w", weight);
  checks.view("out", read_only(out));
  checks.has_format("out", out.format, weight.format);
  checks.has_shape("out", out, weight.rows, weight.columns);
  checks.require(!overlaps(extent(read_only(out), context.device_type), weight),
                 "out must not overlap w");
  check_packable(context, weight, out.input_format);
  if (weight.rows > 0) dispatch(context, PackProblem{weight, out});
}

void unpack(const Context& context, const PackedView& weight, const MutableQuantizedView& out) {
  const Checks checks("unpack", context);
  checks.view("w", weight);
  checks.view("out", out);
  checks.has_format("out", out.format, weight.format);
  checks.has_shape("out", out, weight.rows, weight.columns);
  if (weight.rows == 0) return;
  checks.require(out.global_scale.data != nullptr && (out.rows == 1 || out.global_scale.stride > 0),
                 "out must have room for a global scale a row");
  checks.require(!overlaps(extent(weight, context.device_type), read_only(out)),
                 "out must not overlap w");
  dispatch(context, UnpackProblem{weight, out});
}

}  // namespace blockscale
