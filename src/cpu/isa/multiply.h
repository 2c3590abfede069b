// The matrix product's inner loops, over an instruction set `Isa`:
//   Vector, kLanes       a vector of floats
//   kPanelRows           weight rows that meet two vectors of tokens in registers
//   column(position)     the order in which decode() delivers a run
//   decode(...)          16 bytes of codes and two scale bytes to a run of floats
//   decode_fp8(...)      32 codes and a scale to a run of floats, in their own order
//   multiply_add(a, b, c)
//   decode_two(...)      optional: two runs under one scale byte
//   lane_scales(a, b)    with it: for each lane, the scale of the NVFP4 block that it decodes
//
// Each source file that includes this has its own compiler flags. The linker would merge ordinary
// inline functions across them, so everything here is a template of Isa or is forced inline.
#pragma once

#include <cstring>

#include "cpu/isa/weight_rows.h"

namespace blockscale::cpu {

template <class Isa>
struct Multiply {
  using Vector = typename Isa::Vector;
  static constexpr int kRunVectors = kRun / Isa::kLanes;
  static constexpr int kStripTokens = 2 * Isa::kLanes;
  static constexpr int kTaskRows = 48;
  static constexpr int kPanelColumns = 256;
  static_assert(kTaskRows % Isa::kPanelRows == 0 && kMaxTaskTokens % kStripTokens == 0);

  BS_INLINE static Vector load_vector(const float* values) {
    Vector vector;
    std::memcpy(&vector, values, sizeof vector);
    return vector;
  }

  BS_INLINE static void store_vector(float* values, Vector vector) {
    std::memcpy(values, &vector, sizeof vector);
  }

  using Nvfp4Row = Fp4Row<Isa, Format::kNvfp4>;

  template <int kTokens>
  BS_INLINE static void add_run(const Vector (&weights)[kRunVectors], const float* x,
                                int64_t stride, Vector (&sums)[kTokens]) {
#pragma GCC unroll 32
    for (int i = 0; i < kRunVectors * kTokens; ++i) {
      const int64_t v = i / kTokens;
      const int t = i % kTokens;
      sums[t] =
          Isa::multiply_add(weights[v], load_vector(x + t * stride + v * Isa::kLanes), sums[t]);
    }
  }

  // Scaling a run's sums can be cheaper than fetching two tables, but only for NVFP4 is it safe
  // from overflow. Returns how many runs it has added.
  template <int kRows, int kTokens>
  BS_INLINE static int64_t add_run_pairs(const Task& task, const Nvfp4Row (&rows)[kRows],
                                         int64_t stride, const float* x,
                                         Vector (&sums)[kRows][kTokens]) {
    constexpr uint8_t kOne = 0x38;
    const ValueTables& tables = *task.tables;
    const int64_t runs = task.weight.columns / (2 * kRun) * 2;
    for (int64_t run = 0; run < runs; run += 2) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        if (r % 2 == 0)
          prefetch(rows[0].codes,
                   kRows * (task.weight.code_row_stride + run * (kRun / 2)) + r * kRun);
        Vector weights[2][kRunVectors];
        Isa::decode_two(tables, rows[r].codes + run * (kRun / 2), kOne, weights);
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i) {
          const uint8_t* bytes = rows[r].scales + (run + i) * 2 * stride;
          const Vector scales =
              Isa::lane_scales(tables.scales[bytes[0]], tables.scales[bytes[stride]]);
          Vector parts[kTokens] = {};
          add_run(weights[i], x + (run + i) * kRun, task.padded_columns, parts);
          for (int t = 0; t < kTokens; ++t)
            sums[r][t] = Isa::multiply_add(parts[t], scales, sums[r][t]);
        }
      }
      prefetch(rows[0].scales, kRows * (task.weight.scale_row_stride + run * 2));
    }
    return runs;
  }

  // Enough rows run side by side to hide the latency of their sums.
  template <class Row, int kTokens, int kRows = (kTokens <= 2 ? 4 : 2)>
  static void dot_rows(const Task& task, int first_token) {
    const auto& weight = Row::weight(task);
    const int64_t runs = weight.columns / kRun;
    const int64_t stride = task.padded_columns;
    const float* x = task.x + first_token * stride;
    for (int first_row = 0; first_row < task.rows; first_row += kRows) {
      Row rows[kRows];
      for (int r = 0; r < kRows; ++r) rows[r] = Row::of(task, first_row + r);
      Vector sums[kRows][kTokens] = {};
      Vector weights[kRunVectors];
      int64_t run = 0;
      if constexpr (std::is_same_v<Row, Nvfp4Row> && requires { Isa::lane_scales(0, 0); }) {
        const int64_t step = task.weight.scale_column_stride;  // a constant one saves registers
        run = step == 1 ? add_run_pairs(task, rows, 1, x, sums)
                        : add_run_pairs(task, rows, step, x, sums);
      }
      for (; run < runs; ++run) {
        // Rows are too short for the hardware's prefetcher. This covers the next ones, if adjacent.
        for (int line = 0; line < kRows * Row::kRunBytes; line += 64)
          prefetch(rows[0].codes, kRows * (weight.code_row_stride + run * Row::kRunBytes) + line);
        if (run % 8 == 0) rows[0].prefetch_scales(task, kRows, run);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          rows[r].decode(task, run, weights);
          add_run(weights, x + run * kRun, stride, sums[r]);
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        if (runs * kRun < stride) {
          rows[r].decode_half(task, runs, weights);
          add_run(weights, x + runs * kRun, stride, sums[r]);
        }
#pragma GCC unroll 4
        for (int t = 0; t < kTokens; ++t)
          task.sums[first_row + r][first_token + t] = add_lanes(sums[r][t]);
      }
    }
  }

  BS_INLINE static float add_lanes(Vector vector) {
    float lanes[Isa::kLanes];
    store_vector(lanes, vector);
    float sum = 0;
    for (const float lane : lanes) sum += lane;
    return sum;
  }

  template <class Row>
  static void rows_of(const Task& task) {
    int token = 0;
    for (; token + 4 <= task.tokens; token += 4) dot_rows<Row, 4>(task, token);
    if (task.tokens - token == 3) dot_rows<Row, 3>(task, token);
    if (task.tokens - token == 2) dot_rows<Row, 2>(task, token);
    if (task.tokens - token == 1) dot_rows<Row, 1>(task, token);
  }

  static void fp4_rows(const Task& task) {
    with_format(task.weight.format, [&]<class F>(F) { rows_of<Fp4Row<Isa, F::kFormat>>(task); });
  }

  using PanelRow = float[kPanelColumns + 16];  // the 16 spread the rows over the cache's sets

  template <class Row>
  static void decode_panel(const Task& task, int64_t first_column, int columns, PanelRow* panel) {
    for (int r = 0; r < round_up(task.rows, Isa::kPanelRows); ++r) {
      const auto row = Row::of(task, r);
      prefetch(row.codes, (first_column + 2 * kPanelColumns) / kRun * Row::kRunBytes);
      for (int column = 0; column < columns; column += kRun) {
        const int64_t run = (first_column + column) / kRun;
        Vector weights[kRunVectors];
        if (run < Row::weight(task).columns / kRun) {
          row.decode(task, run, weights);
        } else {
          row.decode_half(task, run, weights);
        }
        std::memcpy(&panel[r][column], weights, sizeof weights);
      }
    }
  }

  // Adds kPanelRows rows times one strip of tokens to `sums`. `next` is read soon after.
  BS_INLINE static void multiply_strip(const PanelRow* panel, const float* x, int columns,
                                       const float* next, SumRow* sums, int token) {
    Vector left[Isa::kPanelRows] = {};
    Vector right[Isa::kPanelRows] = {};
    for (int first = 0; first < columns; first += 4, next += 16) {
      prefetch(next, 0);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i, x += kStripTokens) {
        const Vector x_left = load_vector(x);
        const Vector x_right = load_vector(x + Isa::kLanes);
#pragma GCC unroll 16
        for (int r = 0; r < Isa::kPanelRows; ++r) {
          const Vector weight = panel[r][first + i] - Vector{};  // a broadcast
          left[r] = Isa::multiply_add(weight, x_left, left[r]);
          right[r] = Isa::multiply_add(weight, x_right, right[r]);
        }
      }
    }
#pragma GCC unroll 16
    for (int r = 0; r < Isa::kPanelRows; ++r) {
      float* out = &sums[r][token];
      store_vector(out, load_vector(out) + left[r]);
      store_vector(out + Isa::kLanes, load_vector(out + Isa::kLanes) + right[r]);
    }
  }

  template <class Row>
  static void panels_of(const Task& task) {
    panels(task, decode_panel<Row>);
  }

  static void fp4_panels(const Task& task) {
    with_format(task.weight.format, [&]<class F>(F) { panels_of<Fp4Row<Isa, F::kFormat>>(task); });
  }

  static void panels(const Task& task, void (*decode)(const Task&, int64_t, int, PanelRow*)) {
    alignas(64) PanelRow panel[kTaskRows];
    for (int r = 0; r < kTaskRows; ++r) {
      std::memset(task.sums[r], 0, round_up(task.tokens, kStripTokens) * sizeof(float));
    }
    for (int64_t first = 0; first < task.padded_columns; first += kPanelColumns) {
      const auto columns =
          static_cast<int>(smaller<int64_t>(kPanelColumns, task.padded_columns - first));
      decode(task, first, columns, panel);
      for (int token = 0; token < task.tokens; token += kStripTokens) {
        const float* x = task.x + token * task.padded_columns + first * kStripTokens;
        const float* next =
            token + kStripTokens < task.tokens ? x + kStripTokens * task.padded_columns : x;
        for (int r = 0; r < task.rows; r += Isa::kPanelRows) {
          // Each pass fetches a further piece of the next strip.
          const int piece = r / Isa::kPanelRows % (kStripTokens / 4) * columns * 4;
          multiply_strip(&panel[r], x, columns, next + piece, &task.sums[r], token);
        }
      }
    }
  }

  template <DType kType>
  static void store_as(const Epilogue& epilogue, const Task& task, int64_t first_token) {
    const int rows = task.rows;
    RowTerms terms[kMaxTaskRows];
    for (int r = 0; r < rows; ++r)
      terms[r] = row_terms(epilogue, fetch_row_terms(epilogue, task.first_row + r));
    MutableMatrixView out = epilogue.out;
    out.dtype = kType;
    const int64_t first_row = task.first_row;
    for (int t = 0; t < task.tokens; ++t) {
      float sums[kMaxTaskRows];
      for (int r = 0; r < rows; ++r) sums[r] = task.sums[r][t];
      const float scale = load(epilogue.token_scales, first_token + t);
      for (int r = 0; r < rows; ++r)
        store(out, first_token + t, first_row + r, finish(sums[r] * scale, terms[r]));
    }
  }

  static void store_sums(const Epilogue& epilogue, const Task& task, int64_t first_token) {
    if (epilogue.out.dtype == DType::kBFloat16)
      store_as<DType::kBFloat16>(epilogue, task, first_token);
    if (epilogue.out.dtype == DType::kFloat16)
      store_as<DType::kFloat16>(epilogue, task, first_token);
    if (epilogue.out.dtype == DType::kFloat32)
      store_as<DType::kFloat32>(epilogue, task, first_token);
  }
};

}  // namespace blockscale::cpu
