#include "core/gemm/prenorm.h"
#include "ops/checks.h"
#include "ops/dispatch.h"

namespace blockscale {
namespace {

constexpr int64_t kMaxRows = 4096;  // of the weight

void check_input(const Checks& checks, const char* name, const MatrixView& view, DType dtype,
                 const char* type_name) {
  checks.view(name, view);
  checks.require(view.dtype == dtype, name, " must be ", type_name);
  checks.require(view.columns % 8 == 0, name, " must have K a multiple of 8, got ", view.columns);
  checks.require(view.rows * view.columns == 0 ||
                     (is_aligned(view.data, 16) &&
                      (view.rows == 1 || view.row_stride * element_bytes(dtype) % 16 == 0)),
                 name, " must have rows that are aligned to 16 bytes");
}

}  // namespace

void prenorm_linear(const Context& context, const PrenormArguments& arguments) {
  const Checks checks("prenorm_linear", context);
  const auto& [x, weight, products, squares, splits] = arguments;
  check_input(checks, "x", x, DType::kBFloat16, "bfloat16");
  check_input(checks, "weight", weight, DType::kFloat32, "float32");
  checks.has_shape("weight", weight, weight.rows, x.columns);
  checks.require(weight.rows > 0 && weight.rows <= kMaxRows, "weight must have from 1 to ",
                 kMaxRows, " rows, got ", weight.rows);
  checks.require(splits > 0 && splits <= kMaxPrenormSplits, "splits must be from 1 to ",
                 kMaxPrenormSplits, ", got ", splits);
  const int64_t count = splits * x.rows;
  checks.memory("products", products, count * weight.rows, sizeof(float));
  checks.memory("squares", squares, count, sizeof(float));
  const Extent first = extent(products, count * weight.rows, sizeof(float));
  const Extent second = extent(squares, count, sizeof(float));
  for (const Extent& input : {extent(x), extent(weight)}) {
    checks.require(!input.overlaps(first) && !input.overlaps(second) && !first.overlaps(second),
                   "the results must not overlap an input or each other");
  }
  if (x.rows > 0) dispatch(context, arguments);
}

}  // namespace blockscale
