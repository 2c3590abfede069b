// RMSNorm, for the quantizers and the products that take normalized rows.
#pragma once

#include <algorithm>
#include <vector>

#include "core/quantize/rmsnorm.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {

// Calls visit(row, its normalized values). If one of them is not finite, all are NaN.
template <class Visit>
void for_each_normalized_row(const Context& context, const FloatKernels& isa, const MatrixView& x,
                             const RmsNorm& norm, const Visit& visit) {
  std::vector<float> weight(x.columns, 1);
  if (norm.weight.data != nullptr) isa.load_row(norm.weight, 0, false, weight.data());
  for_each_row(context, x.rows, x.columns, [&](int64_t row, float* values) {
    isa.load_row(x, row, false, values);
    if (norm.residual.data != nullptr) {
      isa.load_row(read_only(norm.residual), row, true, values);
      isa.store_row(values, norm.residual, row);
    }
    const double sum = isa.sum_of_squares(values, x.columns);
    const float factor = sum > bits_float(kInfinityBits - 1) ? kRescueFactor : 1;
    const float inv_rms = inverse_rms(static_cast<float>(sum * factor * factor),
                                      static_cast<int>(x.columns), norm.eps, factor);
    if (norm.inv_rms != nullptr) norm.inv_rms[row] = inv_rms;
    isa.normalize(values, x.columns, inv_rms, weight.data());
    if (isa.amax(values, x.columns) >= kInfinityBits)
      std::fill_n(values, x.columns, bits_float(kNanBits));
    visit(row, values);
  });
}

}  // namespace blockscale::cpu
