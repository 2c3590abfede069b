// Owning matrices for tests. Each buffer has its exact size, so that ASan sees any overrun.
#pragma once

#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "blockscale/blockscale.h"
#include "core/access.h"

namespace blockscale::testing {

struct Floats {
  int64_t rows;
  int64_t columns;
  std::vector<float> values = std::vector<float>(rows * columns);

  MutableMatrixView view() { return {values.data(), DType::kFloat32, rows, columns, columns}; }
};

struct Bfloat16s {
  int64_t rows;
  int64_t columns;
  std::vector<uint16_t> bits = std::vector<uint16_t>(rows * columns);

  MutableMatrixView view() { return {bits.data(), DType::kBFloat16, rows, columns, columns}; }
  float last() const { return bf16_to_float(bits.back()); }
};

struct Quantized {
  Format format;
  int64_t rows;
  int64_t columns;
  std::vector<uint8_t> codes = std::vector<uint8_t>(rows * columns / 2);
  std::vector<uint8_t> scales = std::vector<uint8_t>(rows * block_of(format, columns));
  std::vector<float> global_scales = std::vector<float>(rows, 1);

  MutableQuantizedView view() {
    return {format,
            rows,
            columns,
            codes.data(),
            columns / 2,
            scales.data(),
            block_of(format, columns),
            1,
            {global_scales.data(), 1}};
  }
};

// Small whole numbers, whose products with random_weight()'s values add up exactly in float32.
inline Floats random_integers(int64_t rows, int64_t columns) {
  std::mt19937 random(rows);
  Floats matrix{rows, columns};
  for (float& value : matrix.values) value = static_cast<float>(random() % 9) - 4;
  return matrix;
}

inline Quantized random_weight(Format format, int64_t rows, int64_t columns) {
  std::mt19937 random(columns);
  Quantized weight{format, rows, columns};
  for (uint8_t& byte : weight.codes) byte = random();
  for (uint8_t& byte : weight.scales)
    byte = format == Format::kNvfp4 ? 0x30 + random() % 16 : 125 + random() % 4;
  for (float& scale : weight.global_scales) scale = static_cast<float>(1U << random() % 3);
  return weight;
}

struct Fp8 {
  int64_t rows;
  int64_t columns;
  int side;  // of its square blocks
  std::vector<uint8_t> codes = std::vector<uint8_t>(rows * columns);
  std::vector<float> scales = std::vector<float>(ceil_div(rows, side) * ceil_div(columns, side));

  MutableFp8View view() {
    return {.rows = rows,
            .columns = columns,
            .codes = codes.data(),
            .code_row_stride = columns,
            .scales = scales.data(),
            .scale_row_stride = ceil_div(columns, side),
            .block_rows = side,
            .block_columns = side};
  }
};

// With as few bits as random_weight().
inline Fp8 random_fp8(int64_t rows, int64_t columns, int side) {
  std::mt19937 random(columns);
  Fp8 weight{rows, columns, side};
  for (uint8_t& byte : weight.codes) byte = (0x30 + random() % 16) | random() % 2 << 7;
  for (float& scale : weight.scales) scale = static_cast<float>(1 + random() % 3);
  return weight;
}

template <class View>
std::vector<float> product(const Floats& x, const View& weight) {
  std::vector<float> result;
  for (int64_t token = 0; token < x.rows; ++token) {
    for (int64_t row = 0; row < weight.rows; ++row) {
      float sum = 0;
      for (int64_t k = 0; k < x.columns; ++k) {
        sum += x.values[token * x.columns + k] * load_code(weight, row, k) *
               load_block_scale(weight, row, k);
      }
      result.push_back(sum * load(weight.global_scale, row));
    }
  }
  return result;
}

template <class Action>
std::string refusal(Action action) {
  try {
    action();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "accepted";
}

struct Packed {
  explicit Packed(const Quantized& like)
      : bytes(packed_bytes(DeviceType::kCpu, like.format, like.rows, like.columns), 0xAB),
        view{like.format, like.rows, like.columns, bytes.data()} {}

  std::vector<uint8_t> bytes;
  MutablePackedView view;
};

}  // namespace blockscale::testing
