#include "blockscale/dequantize.h"

#include "core/quantize/dequantize.h"
#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale {
namespace {

using Source = std::variant<QuantizedView, Fp8View>;

void check_and_dispatch(const Checks& checks, const Context& context,
                        const DequantizeProblem& problem, const Extent& out) {
  checks.require(!std::visit([&](const auto& view) { return overlaps(out, view); }, problem.source),
                 "out must not overlap the source");
  if (out.begin == out.end) return;
  dispatch(context, problem);
}

}  // namespace

void dequantize(const Context& context, const Source& source, const MutableMatrixView& out) {
  const Checks checks("dequantize", context);
  const Shape shape = checks.operand("the source", source);
  checks.view("out", out);
  checks.has_shape("out", out, shape.rows, shape.columns);
  check_and_dispatch(checks, context, {source, out, nullptr}, extent(read_only(out)));
}

void dequantize(const Context& context, const Source& source, double* out) {
  const Checks checks("dequantize", context);
  const Shape shape = checks.operand("the source", source);
  const int64_t count = shape.rows * shape.columns;
  checks.memory("out", out, count, sizeof(double));
  check_and_dispatch(checks, context, {source, {}, out}, extent(out, count, sizeof(double)));
}

}  // namespace blockscale
