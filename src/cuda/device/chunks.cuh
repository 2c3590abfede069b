// Wide reads and writes of a thread's chunk of a row. A chunk starts at a multiple of its size.
#pragma once

#include "core/access.h"
#include "cuda/device/pairs.cuh"
#include "cuda/ptx/sm80.cuh"

namespace blockscale::gpu {

inline constexpr int kChunk = 16;

// A matrix with bfloat16 rows that are aligned and hold whole chunks. Kernels are compiled a second
// time for these, without the branches that all other matrices need.
template <Access kAccess>
bool is_ideal(const BasicMatrixView<kAccess>& view) {
  return view.dtype == DType::kBFloat16 && rows_are_aligned(view, 16) && view.columns % kChunk == 0;
}

template <bool kIdeal, Access kAccess>
__device__ __forceinline__ DType dtype_of(const BasicMatrixView<kAccess>& view) {
  return kIdeal ? DType::kBFloat16 : view.dtype;
}

template <bool kIdeal, Access kAccess>
__device__ __forceinline__ auto* address(const BasicMatrixView<kAccess>& view, int64_t row,
                                         int64_t column) {
  return static_cast<Pointer<kAccess, char>>(view.data) +
         (row * view.row_stride + column) * element_bytes(dtype_of<kIdeal>(view));
}

// A chunk as it lies in memory. A GPU waits for a load only when it first computes with it.
template <int kCount>
struct RawChunk {
  uint32_t words[kCount];

  template <int kWords>
  __device__ void read(const char* source) {
    BS_UNROLL
    for (int i = 0; i < kWords; i += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(source)[i / 4];
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }

  __device__ void convert(DType dtype, float (&values)[kCount]) const {
    if (dtype == DType::kBFloat16) {
      BS_UNROLL
      for (int i = 0; i < kCount; ++i)
        values[i] = bits_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    } else if (dtype == DType::kFloat16) {
      BS_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = fp16_to_float(words[i / 2] >> i % 2 * 16);
    } else {
      BS_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] = bits_float(words[i]);
    }
  }
};

// Columns beyond the row read as zeros. An ideal row holds whole chunks.
template <bool kIdeal, int kCount = kChunk>
__device__ __forceinline__ RawChunk<kCount> fetch_chunk(const MatrixView& view, int64_t row,
                                                        int64_t column) {
  RawChunk<kCount> raw{};
  const char* source = address<kIdeal>(view, row, column);
  const int count = static_cast<int>(view.columns) - static_cast<int>(column);
  const bool is_float32 = dtype_of<kIdeal>(view) == DType::kFloat32;
  if (count >= kCount && (kIdeal || is_aligned(source, 16))) {
    is_float32 ? raw.template read<kCount>(source) : raw.template read<kCount / 2>(source);
  } else if constexpr (!kIdeal) {
    BS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count && is_float32) raw.words[i] = reinterpret_cast<const uint32_t*>(source)[i];
      if (i < count && !is_float32)
        raw.words[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(source)[i]} << i % 2 * 16;
    }
  }
  return raw;
}

template <bool kIdeal, int kCount>
__device__ __forceinline__ void load_chunk(const MatrixView& view, int64_t row, int64_t column,
                                           float (&values)[kCount]) {
  fetch_chunk<kIdeal, kCount>(view, row, column).convert(dtype_of<kIdeal>(view), values);
}

template <bool kIdeal>
__device__ __forceinline__ void prefetch_chunk(const MatrixView& view, int64_t row,
                                               int64_t column) {
  if (static_cast<int>(row) < static_cast<int>(view.rows) &&
      static_cast<int>(column) < static_cast<int>(view.columns)) {
    prefetch_to_l2(address<kIdeal>(view, row, column));
  }
}

// Columns beyond the row are dropped.
template <bool kIdeal, int kCount>
__device__ __forceinline__ void store_chunk(const MutableMatrixView& view, int64_t row,
                                            int64_t column, const float (&values)[kCount]) {
  auto* target = reinterpret_cast<uint4*>(address<kIdeal>(view, row, column));
  const int count = static_cast<int>(view.columns) - static_cast<int>(column);
  const auto store_pairs = [&](auto pair) {
    BS_UNROLL
    for (int i = 0; i < kCount; i += 8) {
      const float* v = values + i;
      target[i / 8] = {pair(v[0], v[1]), pair(v[2], v[3]), pair(v[4], v[5]), pair(v[6], v[7])};
    }
  };
  if (count < kCount || !(kIdeal || is_aligned(target, 16))) {
    BS_UNROLL
    for (int i = 0; i < (kIdeal ? 0 : kCount); ++i) {
      if (i < count) store(view, row, column + i, values[i]);
    }
  } else if (dtype_of<kIdeal>(view) == DType::kBFloat16) {
    store_pairs([](float a, float b) { return bf16_pair(a, b); });
  } else if (view.dtype == DType::kFloat16) {
    store_pairs([](float a, float b) { return fp16_pair(a, b); });
  } else {
    BS_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      reinterpret_cast<float4*>(target)[i / 4] = {values[i], values[i + 1], values[i + 2],
                                                  values[i + 3]};
    }
  }
}

}  // namespace blockscale::gpu
