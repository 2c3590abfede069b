#include <immintrin.h>

#include "cpu/isa/make_kernels.h"

namespace blockscale::cpu {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int kLanes = 16;
  static constexpr int kPanelRows = 12;

  static constexpr int column(int position) {
    return position / 16 * 16 + position % 2 * 8 + position % 16 / 2;
  }

  // A permutation reads only the low four bits of its indices.
  BS_INLINE static Vector decode_block(const float* table, const uint8_t* codes) {
    using Words = uint32_t __attribute__((vector_size(64)));
    long long sixteen = 0;
    std::memcpy(&sixteen, codes, sizeof sixteen);
    const Words shifts = {0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28};
    const Words indices = reinterpret_cast<Words>(_mm512_set1_epi64(sixteen)) >> shifts;
    return _mm512_maskz_permutexvar_ps(0xFFFF, reinterpret_cast<__m512i>(indices),
                                       _mm512_load_ps(table));
  }

  BS_INLINE static void decode(const ValueTables& tables, const uint8_t* codes, uint8_t first_scale,
                               uint8_t second_scale, Vector (&out)[2]) {
    out[0] = decode_block(tables.floats[first_scale], codes);
    out[1] = decode_block(tables.floats[second_scale], codes + 8);
  }

  BS_INLINE static void decode_fp8(const uint8_t* codes, float scale, Vector (&out)[2]) {
    using Halves = uint16_t __attribute__((vector_size(32)));
    for (int v = 0; v < 2; ++v, codes += 16) {
      const auto halves = reinterpret_cast<__m256i>(e4m3_as_fp16(reinterpret_cast<Halves>(
          _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))))));
      out[v] = _mm512_maskz_cvtph_ps(0xFFFF, halves) * 256 * scale;
    }
  }

  BS_INLINE static Vector multiply_add(Vector a, Vector b, Vector c) {
    return _mm512_fmadd_ps(a, b, c);
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = make_kernels<Avx512>("avx512");

}  // namespace blockscale::cpu
