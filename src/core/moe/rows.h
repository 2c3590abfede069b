// The arithmetic on single rows around the expert layer's two products.
#pragma once

#include "blockscale/moe.h"
#include "core/access.h"
#include "core/moe/activation.h"
#include "core/quantize/quantizer.h"

namespace blockscale {

// The place of a channel's gate row (0) or up row (1), among those of `width` channels.
BS_INLINE int64_t gate_up_row(GateUpOrder order, int64_t width, int64_t channel, int part) {
  return order == GateUpOrder::kHalves ? part * width + channel : 2 * channel + part;
}

// Under a limit, much of h may sit at its largest value. A power of two would round it all one way.
BS_INLINE constexpr Fp8Rule hidden_rule() { return {.pow2_scales = false}; }

// A product's input in the workspace: E4M3 codes or bfloat16, then zeros to the end of the row.
struct StagedRows {
  static constexpr int kAlignment = 128;

  Activations format;
  int columns;
  uint8_t* data;
  float* scales;                  // one a row, unless all are 1
  float* block_scales = nullptr;  // only for an x that came as FP8
  int block_columns = 128;
  Fp8Rule rule = kInputRule;

  BS_INLINE int element_bytes() const { return format == Activations::kFp8 ? 1 : 2; }
  BS_INLINE int64_t row_bytes() const {
    return round_up(int64_t{columns} * element_bytes(), kAlignment);
  }
  BS_INLINE int padded_columns() const {
    return static_cast<int>(format == Activations::kFp8 ? row_bytes() : row_bytes() / 2);
  }
  BS_INLINE int blocks() const {
    return block_columns == 128 ? ceil_div(columns, 128) : ceil_div(columns, 32);
  }
  BS_INLINE bool needs_amax() const {
    return format != Activations::kBf16 && block_scales == nullptr;
  }

  // `amax_bits` is the row's largest magnitude_bits(); for NVFP4, of its finite values.
  BS_INLINE float scale_for(uint32_t amax_bits) const {
    return format == Activations::kFp8 ? fp8_block_scale(rule, amax_bits)
                                       : nvfp4_global_scale(amax_bits, kNvfp4Divisor);
  }
};

// Replaces one block's values with code * block scale, which bfloat16 holds exactly.
BS_INLINE void round_to_nvfp4(float* values, float global_scale) {
  constexpr int kBlock = block_size(Format::kNvfp4);
  uint32_t amax = 0;
  BS_UNROLL
  for (int i = 0; i < kBlock; ++i) amax = larger(amax, magnitude_bits(values[i]));
  const BlockScale scale = nvfp4_block_scale(amax, global_scale);
  BS_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    values[i] = e2m1_to_float(scale.has_codes ? encode(values[i], scale.multiplier) : 0) *
                e4m3_to_float(scale.byte);
  }
}

}  // namespace blockscale
