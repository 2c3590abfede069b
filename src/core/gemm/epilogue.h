// What turns the float32 sums of a matrix product into its result. A "row" is a row of the weight,
// hence a column of the output; a "token" is a row of x and of the output.
#pragma once

#include <cmath>

#include "blockscale/views.h"
#include "core/gemm/groups.h"

namespace blockscale {

struct Epilogue {
  MutableMatrixView out;
  MatrixView bias = {};
  RowScales weight_scales = {};
  RowScales token_scales = {};
  float alpha = 1;
  const float* device_alpha = nullptr;
  // From one group to the next.
  int64_t out_step = 0;
  int64_t weight_scale_step = 0;
  int64_t token_scale_step = 0;
};

BS_INLINE Epilogue of_group(Epilogue epilogue, int64_t group) {
  epilogue.out = matrix_at(epilogue.out, {epilogue.out_step}, group);
  epilogue.weight_scales = advanced(epilogue.weight_scales, group * epilogue.weight_scale_step);
  epilogue.token_scales = advanced(epilogue.token_scales, group * epilogue.token_scale_step);
  return epilogue;
}

// Whether two neighbouring results, from an even row on, are one aligned word of bfloat16.
BS_INLINE bool has_bf16_pairs(const Epilogue& epilogue) {
  return epilogue.out.dtype == DType::kBFloat16 && rows_are_aligned(epilogue.out, 4) &&
         (epilogue.out.columns | epilogue.out_step) % 2 == 0;
}

struct RowTerms {
  float factor;
  float bias;
};

// RowTerms as they lie in memory. A GPU waits for a load only when it first computes with it, so
// a kernel can fetch these before its main loop for free.
struct RawRowTerms {
  float weight_scale;
  float device_alpha;
  uint32_t bias_bits;
};

BS_INLINE RawRowTerms fetch_row_terms(const Epilogue& epilogue, int64_t row) {
  return {load(epilogue.weight_scales, row), load(RowScales{epilogue.device_alpha, 0}, 0),
          epilogue.bias.data == nullptr ? 0 : load_bits(epilogue.bias, 0, row)};
}

// `decode_factor` is the power of two by which the kernel's decoded weights are too small.
BS_INLINE RowTerms row_terms(const Epilogue& epilogue, const RawRowTerms& raw,
                             float decode_factor = 1) {
  return {raw.weight_scale * (epilogue.alpha * raw.device_alpha) * decode_factor,
          element_to_float(epilogue.bias.dtype, raw.bias_bits)};
}

// `sum` already carries its token's scale.
BS_INLINE float finish(float sum, const RowTerms& terms) {
  return fmaf(sum, terms.factor, terms.bias);
}

}  // namespace blockscale
