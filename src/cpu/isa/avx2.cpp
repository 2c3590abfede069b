#include <immintrin.h>

#include "cpu/isa/make_kernels.h"

namespace blockscale::cpu {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr int kLanes = 8;
  static constexpr int kPanelRows = 6;

  static constexpr int column(int position) {
    const int vector = position / kLanes;
    const int lane = position % kLanes;
    return lane / 4 * 16 + lane % 4 * 4 + vector % 2 * 2 + vector / 2;
  }

  BS_INLINE static __m256i look_up(const uint8_t (&table)[256][16], uint8_t first_scale,
                                   uint8_t second_scale, __m256i codes) {
    return _mm256_shuffle_epi8(
        _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(table[second_scale]),
                            reinterpret_cast<const __m128i*>(table[first_scale])),
        codes);
  }

  BS_INLINE static long long load_block(const uint8_t* codes) {
    long long block = 0;
    std::memcpy(&block, codes, sizeof block);
    return block;
  }

  BS_INLINE static Vector lane_scales(float first, float second) {
    return _mm256_blend_ps(_mm256_set1_ps(first), _mm256_set1_ps(second), 0xF0);
  }

  // Eight bfloat16 values in each half, as floats.
  BS_INLINE static void widen(__m256i pairs, Vector& even, Vector& odd) {
    even = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
    odd = _mm256_castsi256_ps(pairs & _mm256_set1_epi32(-65536));
  }

  // Each half of a register takes one block's codes, a byte each, through that block's table.
  BS_INLINE static void decode(const ValueTables& tables, const uint8_t* codes, uint8_t first_scale,
                               uint8_t second_scale, Vector (&out)[4]) {
    const __m256i twice = _mm256_blend_epi32(_mm256_set1_epi64x(load_block(codes)),
                                             _mm256_set1_epi64x(load_block(codes + 8)), 0xF0);
    const __m256i apart =
        _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 4, 0, 4)) & _mm256_set1_epi8(15);
    const __m256i low = look_up(tables.low_bytes, first_scale, second_scale, apart);
    const __m256i high = look_up(tables.high_bytes, first_scale, second_scale, apart);
    widen(_mm256_unpacklo_epi8(low, high), out[0], out[1]);
    widen(_mm256_unpackhi_epi8(low, high), out[2], out[3]);
  }

  // Under one scale, a register can take two runs' low nibbles, and then their high ones.
  BS_INLINE static void decode_two(const ValueTables& tables, const uint8_t* codes, uint8_t scale,
                                   Vector (&out)[2][4]) {
    const __m256i blocks =
        _mm256_permute4x64_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)), 0xD8);
    for (int nibble = 0; nibble < 2; ++nibble) {
      const __m256i apart =
          (nibble == 0 ? blocks : _mm256_srli_epi16(blocks, 4)) & _mm256_set1_epi8(15);
      const __m256i low = look_up(tables.low_bytes, scale, scale, apart);
      const __m256i high = look_up(tables.high_bytes, scale, scale, apart);
      widen(_mm256_unpacklo_epi8(low, high), out[0][2 * nibble], out[0][2 * nibble + 1]);
      widen(_mm256_unpackhi_epi8(low, high), out[1][2 * nibble], out[1][2 * nibble + 1]);
    }
  }

  BS_INLINE static void decode_fp8(const uint8_t* codes, float scale, Vector (&out)[4]) {
    using Halves = uint16_t __attribute__((vector_size(32)));
    for (int v = 0; v < 4; v += 2, codes += 16) {
      const auto halves = reinterpret_cast<__m256i>(e4m3_as_fp16(reinterpret_cast<Halves>(
          _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))))));
      out[v] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * 256 * scale;
      out[v + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * 256 * scale;
    }
  }

  BS_INLINE static Vector multiply_add(Vector a, Vector b, Vector c) {
    return _mm256_fmadd_ps(a, b, c);
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = make_kernels<Avx2>("avx2");

}  // namespace blockscale::cpu
