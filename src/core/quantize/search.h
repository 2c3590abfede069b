// The search for the block scale with the least error, stated once for the CPU and the GPU.
#pragma once

#include "core/formats.h"
#include "core/quantize/quantizer.h"

namespace blockscale {

// `quantized` is not empty.
struct SearchProblem {
  MatrixView x;
  MutableQuantizedView quantized;
  MatrixView importance;  // without data, it is all ones
};

namespace cpu {
void run(const Target& target, const SearchProblem& problem);
}  // namespace cpu

namespace gpu {
void run(const Target& target, const SearchProblem& problem);
}  // namespace gpu

// Twice a scale that clips nothing offers only values that the scale offers too. So the search
// starts below that, at top(), and takes kLanes bytes at a time.
template <Format kFormat>
struct SearchRange;

template <>
struct SearchRange<Format::kNvfp4> {
  static constexpr int kLanes = 8;
  static constexpr uint8_t kNan = kE4m3Nan;

  // Half of one of the first eight normal scales may be no scale.
  BS_INLINE static int top(uint32_t amax_bits, float global_scale) {
    return smaller(larger<int>(nvfp4_block_scale(amax_bits, global_scale).byte, 8) + 7, kNan - 1);
  }
};

template <>
struct SearchRange<Format::kMxfp4> {
  static constexpr int kLanes = 4;
  static constexpr uint8_t kNan = kE8m0Nan;

  BS_INLINE static int top(uint32_t amax_bits, float /*global_scale*/) {
    return mxfp4_block_scale(amax_bits, true).byte;
  }
};

// The value of magnitude_to_e2m1(). The addend's last place is the step between the codes there.
BS_INLINE float round_to_e2m1(float magnitude) {
  const uint32_t bits = smaller(float_bits(magnitude), float_bits(6));
  const float addend = bits_float(larger(bits & kInfinityBits, float_bits(1)) + (22U << 23));
  return (bits_float(bits) + addend) - addend;
}

// The power of two that brings a finite magnitude near 1, so that no sum of squares overflows.
BS_INLINE float normalizer(uint32_t bits) {
  return bits_float((254 - smaller(bits >> 23, 253U)) << 23);
}

template <Format kFormat>
class BlockSearch {
 public:
  static constexpr int kBlock = FormatTraits<kFormat>::kBlock;

  // Each has kBlock values.
  BS_INLINE BlockSearch(const float* values, const float* importance, float global_scale)
      : global_scale_(global_scale) {
    uint32_t heaviest = 0;
    BS_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      magnitudes_[i] = bits_float(magnitude_bits(values[i]));
      amax_ = larger(amax_, magnitude_bits(values[i]));
      heaviest = larger(heaviest, importance[i] < 0 ? kNanBits : magnitude_bits(importance[i]));
    }
    is_valid_ =
        larger(amax_, heaviest) < kInfinityBits && global_scale > 0 && is_finite(global_scale);
    unit_ = normalizer(amax_);
    const float weight_unit = normalizer(heaviest);
    BS_UNROLL
    for (int i = 0; i < kBlock; ++i) weights_[i] = importance[i] * weight_unit;
  }

  BS_INLINE uint32_t amax() const { return amax_; }

  // A tie goes to the `present` byte, or else to the larger one.
  BS_INLINE BlockScale best(uint8_t present) const {
    if (!is_valid_) return {Range::kNan, false, 0};
    int best = present;
    float least = bits_float(kInfinityBits);
    for (int top = Range::top(amax_, global_scale_); top >= 0; top -= kLanes) {
      float errors[kLanes];
      find_errors(top, errors);
      BS_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const int byte = larger(top - lane, 0);
        if (errors[lane] < least || (errors[lane] == least && byte == present))
          best = byte, least = errors[lane];
      }
      const int next = top - kLanes;
      if (next >= 0 && next < present && clipping_error(next) >= least) break;
    }
    const auto byte = static_cast<uint8_t>(best);
    return {byte, FormatTraits<kFormat>::scale_to_float(byte) > 0,
            reciprocal_magnitude(step(byte))};
  }

 private:
  using Range = SearchRange<kFormat>;
  static constexpr int kLanes = Range::kLanes;

  BS_INLINE float step(int byte) const {
    return FormatTraits<kFormat>::scale_to_float(static_cast<uint8_t>(byte)) * global_scale_;
  }

  // Of `top` and the bytes below it. Each is summed in the order of the columns.
  BS_INLINE void find_errors(int top, float (&errors)[kLanes]) const {
    float multipliers[kLanes];
    float steps[kLanes];
    BS_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const float own = step(larger(top - lane, 0));
      multipliers[lane] = reciprocal_magnitude(own);
      steps[lane] = own * unit_;
      errors[lane] = 0;
    }
    BS_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      BS_LANES
      for (int lane = 0; lane < kLanes; ++lane) {
        const float code = round_to_e2m1(magnitudes_[i] * multipliers[lane]);
        const float miss = magnitudes_[i] * unit_ - code * steps[lane];
        errors[lane] += miss * miss * weights_[i];
      }
    }
  }

  // No byte from this one down has a smaller error, even as find_errors() rounds it.
  BS_INLINE float clipping_error(int byte) const {
    const float largest = 6 * (step(byte) * unit_);
    float error = 0;
    BS_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      const float miss = larger(magnitudes_[i] * unit_ - largest, 0.0F);
      error += miss * miss * weights_[i];
    }
    return error;
  }

  float magnitudes_[kBlock];
  float weights_[kBlock];
  float global_scale_;
  float unit_;
  uint32_t amax_ = 0;
  bool is_valid_;
};

}  // namespace blockscale
