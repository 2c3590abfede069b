// TMA descriptors. The last coordinate of each picks a matrix of a stack.
#pragma once

#include <cuda.h>

#include "core/gemm/slab_layout.h"

namespace blockscale::gpu {

// Matrices of 8-bit or 16-bit values. Strides count bytes.
struct ByteStack {
  const void* data;
  int element_bytes;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t matrices;  // 1 if they are all the same one
  int64_t step;

  ByteStack(const MatrixView& first, int64_t count, int64_t element_step);
  ByteStack(const Fp8View& first, int64_t count, int64_t element_step);

  // Whether TMA can address them as they are.
  bool suits_tma() const;
};

// How much of a row a miss brings into the L2. Two lines suit kernels that memory bounds.
enum class Fetch : uint8_t { kOneLine, kTwoLines };

// In swizzled boxes that are 128 bytes wide, or half of that.
CUtensorMap matrix_map(const ByteStack& stack, int box_rows, Fetch fetch = Fetch::kTwoLines,
                       bool is_half_wide = false);

// In boxes of whole rows, which are not swizzled.
CUtensorMap plain_map(const ByteStack& stack, int box_rows);

// Rows of whole 128-byte pieces. A box is `box_bytes` of `box_rows` rows, from any row on. It lands
// in octets of 8 rows, each with all of its pieces. Only a box's first 8 rows are kept in bounds.
CUtensorMap row_octet_map(const void* data, int64_t rows, int64_t row_bytes, int box_rows,
                          int box_bytes);

// One matrix of bytes, whose rows pair up as neighbours or across its halves. A box is 128 bytes of
// 32 pairs, and lands as wgmma's A operand with a pair in each thread, like a packed slab. Its
// corner is (column, 0, 0, first pair / 8).
CUtensorMap row_pair_map(const ByteStack& matrix, bool is_halves);

// The same for a stack, whose matrix is a fifth coordinate.
CUtensorMap row_pair_stack_map(const ByteStack& stack, bool is_halves);

// Packed weights, in boxes of whole units.
CUtensorMap slab_map(const PackedView& first, int64_t count, int64_t step, int box_slabs,
                     int box_units);

}  // namespace blockscale::gpu
