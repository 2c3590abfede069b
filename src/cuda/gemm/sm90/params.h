// What the Hopper GEMM's host side and device side share. Each pairing has a source file, so that
// they compile side by side.
#pragma once

#include <cuda.h>

#include <span>

#include "core/gemm/epilogue.h"
#include "cuda/runtime/launch.h"
#include "plan/schedule.h"
#include "plan/tiles.h"

namespace blockscale::gpu::sm90 {

// The block scales of a stack of FP8 matrices. Strides count bytes.
struct ScaleGrid {
  const char* data = nullptr;
  ScaleType type = ScaleType::kFloat32;
  int64_t step = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  bool has_aligned_quads = false;  // of float32, in every row

  BS_INLINE const char* row(int64_t group, int64_t index) const {
    return data + group * step + index * row_stride;
  }
};

// A group's tile with no more FP8 tokens than this loads only so many.
inline constexpr int kFewTokens = 32;

struct GemmParams {
  CUtensorMap x = {};  // [matrices, tokens, K]
  CUtensorMap weights =
      {};                // [matrices, rows, K], or [matrices, slabs, units, a unit's 8-byte words]
  CUtensorMap out = {};  // [matrices, tokens, rows], if `staged`
  CUtensorMap few_x = {};        // x again, if `few_tokens` is not 0
  CUtensorMap few_weights = {};  // for such tiles under token slabs; it fetches two lines at once
  int few_tokens = 0;
  // A group's matrix in each of these is its number times this, 0 or 1.
  int x_stacked = 0;
  int weights_stacked = 0;
  int out_stacked = 0;
  const char* footer = nullptr;  // of packed weights
  int64_t footer_step = 0;
  ScaleGrid x_scales = {};
  ScaleGrid weight_scales = {};
  int scale_columns = 0;  // in a row of x
  int scale_shift = 0;    // from a column to its scale
  Epilogue epilogue;
  Groups groups;
  plan::Schedule schedule;
  plan::Exchange exchange;
  bool staged;              // whether results may leave through shared memory
  bool reads_weights_once;  // most likely
  int streaming_tokens;     // a tile with no more marks its weights to leave the L2 first
  int prefetch_stages;
  bool joins_prior;  // as in Overlap
  bool leads_next;
  int most_tiles;           // that any index can ask for
  Fp8View fp8_weight = {};  // for its shape and blocks, if its rows have scales of their own
};

// One for each of plan::tiles(kPairing). Their functions take a GemmParams.
template <plan::Pairing kPairing>
std::span<const Kernel> kernels();

// Its function also takes a RoutedTerms. It has this one of the FP8 tiles, and stages bfloat16.
Kernel combining_kernel();
inline constexpr int kCombiningTile = plan::kFp8Tiles.size() - 1;

}  // namespace blockscale::gpu::sm90
