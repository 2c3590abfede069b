#include <vector>

#include "core/quantize/scale_tiles.h"
#include "core/quantize/swizzle.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

using scale_tiles::Band;

// One batch's bands. Beyond the last expert, they are empty.
std::vector<Band> list_bands(int64_t rows, const std::int32_t* offsets, int64_t experts) {
  std::vector<Band> bands;
  int64_t begin = offsets == nullptr ? 0 : scale_tiles::clamp_offset(offsets[0], rows);
  for (int64_t expert = 0; expert < experts; ++expert) {
    const int64_t end =
        offsets == nullptr
            ? rows
            : larger<int64_t>(begin, scale_tiles::clamp_offset(offsets[expert + 1], rows));
    for (int64_t row = begin; row < end; row += scale_tiles::kRows) bands.push_back({row, end});
    begin = end;
  }
  bands.resize(swizzled_rows(rows, experts) / scale_tiles::kRows);
  return bands;
}

}  // namespace

void run(const Target& target, const SwizzleProblem& problem) {
  const ScaleBytes& plain = problem.plain;
  const std::vector<Band> bands = list_bands(plain.rows, problem.offsets, problem.experts);
  const int64_t count = std::ssize(bands);
  parallel_for(
      target.context, plain.batches * count, row_grain(scale_tiles::kRows * plain.columns),
      [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) {
          for (int64_t column = 0; column < plain.columns; column += scale_tiles::kColumns) {
            for (int line = 0; line < scale_tiles::kLines; ++line) {
              const auto bytes = scale_tiles::gather_line(plain, index / count,
                                                          bands[index % count], line, column);
              std::memcpy(problem.out + scale_tiles::offset(index * scale_tiles::kRows + line,
                                                            column, plain.columns),
                          &bytes, sizeof bytes);
            }
          }
        }
      });
}

void run(const Target& target, const UnswizzleProblem& problem) {
  const MutableScaleBytes& out = problem.out;
  parallel_for(target.context, out.batches * out.rows, row_grain(out.columns),
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) {
                   const int64_t padded_row =
                       row / out.rows * swizzled_rows(out.rows) + row % out.rows;
                   for (int64_t column = 0; column < out.columns; column += scale_tiles::kColumns) {
                     const uint8_t* source =
                         problem.swizzled + scale_tiles::offset(padded_row, column, out.columns);
                     for (int c = 0; c < scale_tiles::kColumns && column + c < out.columns; ++c)
                       out.data[row * out.columns + column + c] = source[c];
                   }
                 }
               });
}

}  // namespace blockscale::cpu
