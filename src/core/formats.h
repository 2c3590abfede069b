// The table of the 4-bit formats. Other code asks it for a trait, and never which format it has, so
// that a further format does not compile until it has said how it behaves.
#pragma once

#include "blockscale/views.h"
#include "core/numbers.h"

namespace blockscale {

template <Format kWhich>
struct FormatTraits;

template <>
struct FormatTraits<Format::kNvfp4> {
  static constexpr Format kFormat = Format::kNvfp4;
  static constexpr const char* kName = "nvfp4";
  static constexpr int kBlock = block_size(kFormat);
  static constexpr bool kHasGlobalScale = true;  // as its quantizer makes it
  // E4M3 cannot hold the products of its codes and scales.
  static constexpr bool kPacksForFp8 = false;
  static constexpr bool kMayBeExtreme = false;  // as gemm/slab_layout.h defines it
  static constexpr const char* kScaleFault = "scales must be finite, got NaN";

  BS_INLINE static float scale_to_float(uint8_t byte) { return e4m3_to_float(byte); }
  BS_INLINE static bool is_packable(uint8_t byte) { return (byte & 0x7F) != kE4m3Nan; }
};

template <>
struct FormatTraits<Format::kMxfp4> {
  static constexpr Format kFormat = Format::kMxfp4;
  static constexpr const char* kName = "mxfp4";
  static constexpr int kBlock = block_size(kFormat);
  static constexpr bool kHasGlobalScale = false;
  static constexpr bool kPacksForFp8 = true;
  static constexpr bool kMayBeExtreme = true;
  static constexpr const char* kScaleFault =
      "MXFP4 scale bytes must be at most 252, got a larger one or NaN";

  BS_INLINE static float scale_to_float(uint8_t byte) { return e8m0_to_float(byte); }
  // Beyond this, 6 times the scale overflows bfloat16.
  BS_INLINE static bool is_packable(uint8_t byte) { return byte <= 252; }
};

// Returns visit(the format's traits), whose members are constants there.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
BS_INLINE constexpr decltype(auto) with_format(Format format, Visit visit) {
  static_assert(kFormatCount == 2, "each format needs a branch");
  if (format == Format::kNvfp4) return visit(FormatTraits<Format::kNvfp4>{});
  return visit(FormatTraits<Format::kMxfp4>{});
}

inline const char* format_name(Format format) {
  return with_format(format, []<class F>(F) { return F::kName; });
}

BS_INLINE float block_scale_to_float(Format format, uint8_t byte) {
  return with_format(format, [&]<class F>(F) { return F::scale_to_float(byte); });
}

// Divides by a constant, which is far cheaper than by block_size(format).
BS_INLINE int64_t block_of(Format format, int64_t column) {
  return with_format(format, [&]<class F>(F) { return column / F::kBlock; });
}

}  // namespace blockscale
