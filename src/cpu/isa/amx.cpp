// Panels on Intel's tile registers: 32 weight rows x 32 tokens of sums in tiles 0 to 3, weights in
// tiles 4 and 5, x in tiles 6 and 7. These instructions treat subnormal numbers as zero.
#include <immintrin.h>

#include <cstring>

#include "core/access.h"
#include "cpu/kernels.h"

namespace blockscale::cpu {
namespace {

constexpr int kSide = 16;
constexpr int kTileFloats = kSide * kSide;
constexpr int kPanelRuns = 16;

struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};
constexpr TileConfig kTileConfig;

using Panel = __m512i[kPanelRuns][kMaxTaskRows];  // a run of bfloat16 each

// The compiler does not know that tile loads and stores touch memory.
BS_INLINE void order_memory() { asm volatile("" ::: "memory"); }

BS_INLINE __m512i decode_run(const ValueTables& tables, __m128i codes, uint8_t first_scale,
                             uint8_t second_scale) {
  using Words = uint32_t __attribute__((vector_size(64)));
  const __m512i first = _mm512_maskz_loadu_epi64(0x0F, tables.bf16[first_scale]);
  const __m512i both = _mm512_mask_broadcast_i64x4(
      first, 0xF0, _mm256_load_si256(reinterpret_cast<const __m256i*>(tables.bf16[second_scale])));
  constexpr uint32_t kNext = 0x00100010;  // the second half of a run reads the second table
  constexpr Words kHalves = {0,     0,     0,     0,     0,     0,     0,     0,
                             kNext, kNext, kNext, kNext, kNext, kNext, kNext, kNext};
  const auto pairs = reinterpret_cast<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, codes));
  return _mm512_permutexvar_epi16(
      reinterpret_cast<__m512i>(((pairs | pairs << 12) & 0x000F000F) | kHalves), both);
}

void decode_row(const Task& task, int row, int64_t first_run, int runs, Panel& panel) {
  const QuantizedView& weight = task.weight;
  const ValueTables& tables = *task.tables;
  const int64_t source = task.first_row + smaller(row, task.rows - 1);
  const uint8_t* codes = &code_byte(weight, source, first_run * kRun / 2);
  const uint8_t* scales = &scale_byte(weight, source, block_of(weight.format, first_run * kRun));
  const int64_t second = block_of(weight.format, kRun / 2) * weight.scale_column_stride;
  const int64_t step = block_of(weight.format, kRun) * weight.scale_column_stride;
  const auto whole = smaller<int64_t>(runs, weight.columns / kRun - first_run);
  for (int ahead = 0; ahead < kPanelRuns * kRun / 2; ahead += 64)
    prefetch(codes, kPanelRuns * kRun / 2 + ahead);
  prefetch(scales, kPanelRuns * step + 32);
  for (int64_t run = 0; run < whole; ++run) {
    panel[run][row] =
        decode_run(tables, _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes) + run),
                   scales[run * step], scales[run * step + second]);
  }
  if (whole < runs) {  // an NVFP4 row may end half way through its last run
    panel[whole][row] =
        decode_run(tables, _mm_loadu_si64(codes + whole * kRun / 2), scales[whole * step], 0);
  }
}

// `x` is a strip's first run of this panel. A third of the next strip is prefetched, from `ahead`
// bytes on.
void multiply_block(const Panel& panel, int row, int runs, const float* x, int64_t ahead,
                    SumRow* sums, int token) {
  constexpr int kStride = sizeof(SumRow);
  _tile_loadd(0, &sums[row][token], kStride);
  _tile_loadd(1, &sums[row][token + kSide], kStride);
  _tile_loadd(2, &sums[row + kSide][token], kStride);
  _tile_loadd(3, &sums[row + kSide][token + kSide], kStride);
  for (int run = 0; run < runs; ++run, x += 2 * kTileFloats) {
    for (int line = 0; line < 11; ++line) prefetch(x, ahead + line * 64);
    _tile_loadd(4, &panel[run][row], 64);
    _tile_loadd(6, x, 128);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, x + kSide, 128);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, &panel[run][row + kSide], 64);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, &sums[row][token], kStride);
  _tile_stored(1, &sums[row][token + kSide], kStride);
  _tile_stored(2, &sums[row + kSide][token], kStride);
  _tile_stored(3, &sums[row + kSide][token + kSide], kStride);
}

void multiply_panels(const Task& task) {
  const int rows = round_up(task.rows, 2 * kSide);
  for (int row = 0; row < rows; ++row)
    std::memset(task.sums[row], 0, round_up(task.tokens, 2 * kSide) * sizeof(float));
  _tile_loadconfig(&kTileConfig);
  Panel panel;
  for (int64_t first = 0; first < task.padded_columns / kRun; first += kPanelRuns) {
    const auto runs =
        static_cast<int>(smaller<int64_t>(kPanelRuns, task.padded_columns / kRun - first));
    for (int row = 0; row < rows; ++row) decode_row(task, row, first, runs, panel);
    order_memory();
    for (int token = 0; token < task.tokens; token += 2 * kSide) {
      const float* x = task.x + (token * task.padded_columns + first * kRun * 2 * kSide) / 2;
      const int64_t next_strip = 2 * kSide * task.padded_columns * 2;
      for (int row = 0; row < rows; row += 2 * kSide) {
        multiply_block(panel, row, runs, x, next_strip + row / (2 * kSide) * 11 * 64, task.sums,
                       token);
      }
    }
    order_memory();
  }
  _tile_release();
}

constexpr Multiplier make_multiplier() {
  Multiplier multiplier{.multiply = multiply_panels,
                        .column_order = {},
                        .strip_tokens = 2 * kSide,
                        .x_in_pairs = true,
                        .task_rows = kMaxTaskRows,
                        .task_tokens = 256,
                        .least_tokens = 5};
  for (int position = 0; position < kRun; ++position) multiplier.column_order[position] = position;
  return multiplier;
}

}  // namespace

constinit const Multiplier kAmxPanels = make_multiplier();

}  // namespace blockscale::cpu
