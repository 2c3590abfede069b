#include "core/gemm/prenorm.h"
#include "core/access.h"
#include "cpu/dot.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {

void run(const Target& target, const PrenormArguments& arguments) {
  const MatrixView& x = arguments.x;
  const MatrixView& weight = arguments.weight;
  const int64_t part = part_columns(arguments);
  for_each_row(target.context, arguments.splits * x.rows, part, [&](int64_t index, float* values) {
    const int64_t first = smaller(index / x.rows * part, x.columns);
    const int64_t count = smaller(part, x.columns - first);
    for (int64_t i = 0; i < count; ++i) values[i] = load(x, index % x.rows, first + i);
    arguments.squares[index] = dot(values, values, count);
    for (int64_t n = 0; n < weight.rows; ++n) {
      const float* row = static_cast<const float*>(weight.data) + n * weight.row_stride;
      arguments.products[index * weight.rows + n] = dot(values, row + first, count);
    }
  });
}

}  // namespace blockscale::cpu
