// Plain C++ with the compiler's own vectors: SSE2 on x86-64, NEON on Arm.
#include "cpu/isa/make_kernels.h"

namespace blockscale::cpu {
namespace {

struct Portable {
  using Vector = float __attribute__((vector_size(16)));
  static constexpr int kLanes = 4;
  static constexpr int kPanelRows = 6;

  static constexpr int column(int position) { return position; }

  BS_INLINE static void decode(const ValueTables& tables, const uint8_t* codes, uint8_t first_scale,
                               uint8_t second_scale, Vector (&out)[8]) {
#pragma GCC unroll 8
    for (int v = 0; v < 8; ++v, codes += 2) {
      const float* table = tables.floats[v < 4 ? first_scale : second_scale];
      out[v] = Vector{table[codes[0] & 15], table[codes[0] >> 4], table[codes[1] & 15],
                      table[codes[1] >> 4]};
    }
  }

  BS_INLINE static void decode_fp8(const uint8_t* codes, float scale, Vector (&out)[8]) {
    const float* table = value_tables(Format::kNvfp4).scales;  // which are E4M3 too
#pragma GCC unroll 8
    for (int v = 0; v < 8; ++v, codes += 4)
      out[v] = Vector{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]} * scale;
  }

  BS_INLINE static Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }
};

}  // namespace

constinit const Kernels kPortableKernels = make_kernels<Portable>("portable");

}  // namespace blockscale::cpu
