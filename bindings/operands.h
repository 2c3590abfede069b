// The operands of matrix products, as operators take them.
#pragma once

#include <array>

#include "tensors.h"

namespace blockscale::bindings {

// An operand without scales is a float or packed one. FP8's blocks are numbered after the formats.
struct Operand {
  const char* name;
  Entry data;
  Entry scales;
  Entry global_scale;
  std::int64_t format;
};

inline constexpr std::array<Blocking, 4> kFp8Blocks = {
    {{1, 128, 1}, {128, 128, 1}, {1, 32, 1}, {32, 32, 1}}};

inline bool is_fp8(const Operand& operand) {
  return operand.format >= kFormatCount && operand.format < kFormatCount + std::ssize(kFp8Blocks);
}

inline Fp8View fp8_view(const Call& call, const Operand& operand) {
  MutableFp8View view = call.fp8(operand.name, operand.data, operand.scales,
                                 kFp8Blocks.at(operand.format - kFormatCount));
  view.global_scale = call.row_scales(operand.name, operand.global_scale, view.rows);
  return read_only(view);
}

template <class Variant>
Variant quantized_view(const Call& call, const Operand& operand) {
  const auto& [name, data, scales, global_scale, format] = operand;
  if (is_fp8(operand)) return fp8_view(call, operand);
  return read_only(call.quantized(name, to_format(format), data, scales, global_scale));
}

// Packed bytes do not tell their shape.
inline WeightView weight_view(const Call& call, const Operand& w, bool for_fp8, std::int64_t rows,
                              std::int64_t columns) {
  if (w.data.scalar_type() == ScalarType::BFloat16) return read_only(call.matrix(w.name, w.data));
  if (!w.scales)
    return read_only(call.packed(w.name, to_format(w.format), for_fp8, w.data, rows, columns));
  Operand plain = w;
  if (is_fp8(w) && w.data.dim() == 1) plain.data = call.unflattened(w.name, w.data, rows, columns);
  return quantized_view<WeightView>(call, plain);
}

inline Steps steps_of(const Call& call, const Operand& operand, std::int64_t count) {
  return {call.step(operand.name, operand.data, count),
          call.step(operand.name, operand.scales, count),
          call.step(operand.name, operand.global_scale, count)};
}

}  // namespace blockscale::bindings
