// The cache's validated problems, and how an entry is quantized.
#pragma once

#include "blockscale/attention_cache.h"
#include "core/access.h"
#include "core/attention/cache_layout.h"
#include "core/quantize/quantizer.h"
#include "core/target.h"

namespace blockscale::attention {

// In these two, there is an entry.
struct WriteCacheProblem {
  MutableCacheView cache;
  MatrixView entries;
  IdView slots;
};

struct GatherCacheProblem {
  CacheView cache;
  IdView slots;
  MutableMatrixView out;
};

inline constexpr float kAmaxFloor = 1e-4F;

// For a block of an entry, or an index key. Under a NaN scale all codes are 0.
BS_INLINE InputScale entry_scale(uint32_t amax_bits) {
  return input_scale(larger(amax_bits, float_bits(kAmaxFloor)));
}

BS_INLINE uint8_t e8m0_of(const InputScale& scale) {
  return static_cast<uint8_t>(float_bits(scale.value) >> 23);
}

}  // namespace blockscale::attention

namespace blockscale::cpu {
void run(const Target& target, const attention::WriteCacheProblem& problem);
void run(const Target& target, const attention::GatherCacheProblem& problem);
}  // namespace blockscale::cpu

namespace blockscale::gpu {
void run(const Target& target, const attention::WriteCacheProblem& problem);
void run(const Target& target, const attention::GatherCacheProblem& problem);
}  // namespace blockscale::gpu
