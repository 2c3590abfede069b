// One row of a task's weight, as multiply.h reads it. Rows beyond the task repeat its last, and
// their sums are ignored. A row may end half way through its last run.
#pragma once

#include <cstring>

#include "core/access.h"
#include "cpu/kernels.h"

namespace blockscale::cpu {

template <class Isa>
using RunVectors = typename Isa::Vector[kRun / Isa::kLanes];

template <class Isa, Format kFormat>
struct Fp4Row {
  static constexpr int kRunBytes = kRun / 2;

  const uint8_t* codes;
  const uint8_t* scales;

  BS_INLINE static const QuantizedView& weight(const Task& task) { return task.weight; }

  BS_INLINE static Fp4Row of(const Task& task, int row) {
    const int64_t index = task.first_row + smaller(row, task.rows - 1);
    return {&code_byte(task.weight, index, 0), &scale_byte(task.weight, index, 0)};
  }

  BS_INLINE void decode(const Task& task, int64_t run, RunVectors<Isa>& out) const {
    constexpr int kBlocks = kRun / block_size(kFormat);
    const int64_t stride = task.weight.scale_column_stride;
    const uint8_t* first = scales + run * kBlocks * stride;
    Isa::decode(*task.tables, codes + run * kRunBytes, *first, first[(kBlocks - 1) * stride], out);
  }

  BS_INLINE void decode_half(const Task& task, int64_t run, RunVectors<Isa>& out) const {
    uint8_t padded[kRunBytes] = {};
    std::memcpy(padded, codes + run * kRunBytes, kRunBytes / 2);
    Isa::decode(*task.tables, padded, scales[run * 2 * task.weight.scale_column_stride], 0, out);
  }

  BS_INLINE void prefetch_scales(const Task& task, int rows_ahead, int64_t run) const {
    prefetch(scales, rows_ahead * (task.weight.scale_row_stride + run * 2));
  }
};

// A value is its code times its scale, rounded to float32.
template <class Isa>
struct Fp8Row {
  static constexpr int kRunBytes = kRun;

  const uint8_t* codes;
  int64_t scale_row;

  static constexpr int column(int position) { return position; }

  BS_INLINE static const Fp8View& weight(const Task& task) { return task.fp8_weight; }

  BS_INLINE static Fp8Row of(const Task& task, int row) {
    const int64_t index = task.first_row + smaller(row, task.rows - 1);
    return {weight(task).codes + index * weight(task).code_row_stride,
            scale_row_of(weight(task), index)};
  }

  BS_INLINE void decode(const Task& task, int64_t run, RunVectors<Isa>& out) const {
    Isa::decode_fp8(codes + run * kRun, scale(task, run), out);
  }

  BS_INLINE void decode_half(const Task& task, int64_t run, RunVectors<Isa>& out) const {
    uint8_t padded[kRun] = {};
    std::memcpy(padded, codes + run * kRun, kRun / 2);
    Isa::decode_fp8(padded, scale(task, run), out);
  }

  BS_INLINE void prefetch_scales(const Task& /*task*/, int /*rows_ahead*/, int64_t /*run*/) const {}

  BS_INLINE float scale(const Task& task, int64_t run) const {
    return scale_to_float(weight(task).scale_type,
                          load_scale_bits(weight(task), scale_row, run * kRun));
  }
};

template <class Isa>
struct Bf16Row {
  static constexpr int kRunBytes = 2 * kRun;

  struct Weight {
    int64_t columns;
    int64_t code_row_stride;
  };

  const uint8_t* codes;

  // A vector takes the even columns of its words, and the next one the odd columns.
  static constexpr int column(int position) {
    const int vector = position / Isa::kLanes;
    return vector / 2 * 2 * Isa::kLanes + position % Isa::kLanes * 2 + vector % 2;
  }

  BS_INLINE static Weight weight(const Task& task) {
    return {task.bf16_weight.columns, 2 * task.bf16_weight.row_stride};
  }

  BS_INLINE static Bf16Row of(const Task& task, int row) {
    const int64_t index = task.first_row + smaller(row, task.rows - 1);
    return {static_cast<const uint8_t*>(task.bf16_weight.data) +
            index * weight(task).code_row_stride};
  }

  BS_INLINE void decode(const Task& /*task*/, int64_t run, RunVectors<Isa>& out) const {
    widen(codes + run * kRunBytes, out);
  }

  BS_INLINE void decode_half(const Task& /*task*/, int64_t run, RunVectors<Isa>& out) const {
    uint8_t padded[kRunBytes] = {};
    std::memcpy(padded, codes + run * kRunBytes, kRunBytes / 2);
    widen(padded, out);
  }

  BS_INLINE void prefetch_scales(const Task& /*task*/, int /*rows_ahead*/, int64_t /*run*/) const {}

  BS_INLINE static void widen(const uint8_t* bytes, RunVectors<Isa>& out) {
    using Vector = typename Isa::Vector;
    using Words = decltype(Vector{} < Vector{});
    for (int v = 0; v < kRun / Isa::kLanes; v += 2, bytes += sizeof(Words)) {
      Words pairs;
      std::memcpy(&pairs, bytes, sizeof pairs);
      out[v] = reinterpret_cast<Vector>(pairs << 16);
      out[v + 1] = reinterpret_cast<Vector>(pairs & -65536);
    }
  }
};

// Sixteen E4M3 codes, sign-extended to 16 bits, as float16 numbers that are 256 times too small.
// Adding 1 to NaN's fields carries into the one bit that it lacks to be float16's NaN.
template <class Halves>
BS_INLINE Halves e4m3_as_fp16(Halves codes) {
  const Halves bits = codes << 7;
  return (bits & 0xBF80) | (((bits & 0x3F80) + 0x80) & 0x4000);
}

}  // namespace blockscale::cpu
