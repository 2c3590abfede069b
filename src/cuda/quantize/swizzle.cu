// Scales into core/quantize/scale_tiles.h's layout, and back.
//
// A block takes a band of 128 rows x block_columns(), and a thread writes whole lines of 16 bytes.
// With experts, every block works out from the offsets which rows its band holds.
#include <cub/block/block_scan.cuh>

#include "core/quantize/scale_tiles.h"
#include "core/quantize/swizzle.h"
#include "cuda/device/elementwise.cuh"

namespace blockscale::gpu {
namespace {

using scale_tiles::Band;

constexpr int kTilesAtOnce = kFlatThreads / scale_tiles::kLines;
constexpr int kPassColumns = kTilesAtOnce * scale_tiles::kColumns;

// With experts, blocks are fewer and wider, since each has to search the offsets.
constexpr int block_columns(bool has_experts) { return (has_experts ? 8 : 2) * kPassColumns; }

// Beyond the last expert, the band is empty.
__device__ Band find_band(const std::int32_t* offsets, int experts, int64_t rows, int64_t index) {
  using Scan = cub::BlockScan<int, kFlatThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scans[2];
  __shared__ int found[2];
  __syncthreads();  // the last call has been read
  if (threadIdx.x < 2) found[threadIdx.x] = 0;
  int reached = scale_tiles::clamp_offset(offsets[0], rows);
  int bands_before = 0;
  for (int first = 0; first < experts && bands_before <= index; first += kFlatThreads) {
    const int expert = first + static_cast<int>(threadIdx.x);
    const int offset = expert < experts ? scale_tiles::clamp_offset(offsets[expert + 1], rows) : 0;
    int begin, largest, first_band, all_bands;
    Scan(scans[0]).ExclusiveScan(
        offset, begin, reached, [](int a, int b) { return larger(a, b); }, largest);
    const int end = larger(begin, offset);
    const int bands = ceil_div(end - begin, scale_tiles::kRows);
    Scan(scans[1]).ExclusiveSum(bands, first_band, all_bands);
    const int64_t within = index - bands_before - first_band;
    if (within >= 0 && within < bands)
      found[0] = begin + static_cast<int>(within) * scale_tiles::kRows, found[1] = end;
    reached = larger(reached, largest);
    bands_before += all_bands;
  }
  __syncthreads();
  return {found[0], found[1]};
}

// The rows of `pieces` are the bands of all batches.
template <bool kExperts>
__global__ void __launch_bounds__(kFlatThreads)
    swizzle_kernel(const ScaleBytes plain, const std::int32_t* offsets, int experts,
                   const Items pieces, uint32_t bands, uint8_t* out) {
  begin_kernel();
  constexpr int kBlockColumns = block_columns(kExperts);
  const int line = static_cast<int>(threadIdx.x / kTilesAtOnce);
  for (uint64_t piece = blockIdx.x; piece < pieces.count; piece += gridDim.x) {
    const uint32_t index = pieces.row(piece);
    const Band band = kExperts ? find_band(offsets, experts, plain.rows, index)
                               : Band{int64_t{index % bands} * scale_tiles::kRows, plain.rows};
    const int64_t first = int64_t{pieces.position(piece)} * kBlockColumns +
                          threadIdx.x % kTilesAtOnce * scale_tiles::kColumns;
    scale_tiles::Line lines[kBlockColumns / kPassColumns];
    BS_UNROLL
    for (int pass = 0; pass < kBlockColumns / kPassColumns; ++pass) {
      lines[pass] =
          scale_tiles::gather_line(plain, index / bands, band, line, first + pass * kPassColumns);
    }
    uint8_t* target =
        out + scale_tiles::offset(int64_t{index} * scale_tiles::kRows + line, first, plain.columns);
    BS_UNROLL
    for (int pass = 0; pass < kBlockColumns / kPassColumns; ++pass) {
      if (first + pass * kPassColumns >= plain.columns) break;
      reinterpret_cast<scale_tiles::Line*>(target)[pass * kFlatThreads] = lines[pass];
    }
  }
}

// An item is a tile's four columns of one row.
__global__ void __launch_bounds__(kFlatThreads)
    unswizzle_kernel(const uint8_t* swizzled, const Items items, const MutableScaleBytes out) {
  begin_kernel();
  const auto rows = static_cast<uint32_t>(out.rows);
  for_each_item(items, [&](int64_t row, int64_t tile) {
    const int64_t column = tile * scale_tiles::kColumns;
    const auto index = static_cast<uint32_t>(row);
    const uint8_t* source =
        swizzled +
        scale_tiles::offset(index / rows * swizzled_rows(rows) + index % rows, column, out.columns);
    uint8_t* target = out.data + row * out.columns + column;
    if (column + 4 <= out.columns && is_aligned(source, 4) && is_aligned(target, 4)) {
      *reinterpret_cast<uint32_t*>(target) = *reinterpret_cast<const uint32_t*>(source);
    } else {
      for (int c = 0; c < 4 && column + c < out.columns; ++c) target[c] = source[c];
    }
  });
}

}  // namespace

void run(const Target& target, const SwizzleProblem& problem) {
  const auto& [plain, offsets, experts, out] = problem;
  const int64_t bands = swizzled_rows(plain.rows, experts) / scale_tiles::kRows;
  const Items pieces(plain.batches * bands,
                     ceil_div(plain.columns, block_columns(offsets != nullptr)));
  launch(Stream(target.context), offsets != nullptr ? swizzle_kernel<true> : swizzle_kernel<false>,
         flat_grid(static_cast<int64_t>(pieces.count) * kFlatThreads), plain, offsets,
         static_cast<int>(experts), pieces, static_cast<uint32_t>(bands), out);
}

void run(const Target& target, const UnswizzleProblem& problem) {
  const auto& [swizzled, out] = problem;
  const Items items(out.batches * out.rows, ceil_div(out.columns, scale_tiles::kColumns));
  launch(Stream(target.context), unswizzle_kernel, items.grid(), swizzled, items, out);
}

}  // namespace blockscale::gpu
