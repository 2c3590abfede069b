// Puts entries into the attention's cache, and takes them out.
#pragma once

#include "blockscale/attention_views.h"
#include "blockscale/context.h"

namespace blockscale::attention {

// `entries` is [T, 512], already normalized and rotated, and `slots` is [T, 1]. A slot outside the
// cache is skipped. No slot may be named twice.
void write_cache(const Context& context, const MutableCacheView& cache, const MatrixView& entries,
                 const IdView& slots);

// `out` is bfloat16 [T, 512]. A slot outside the cache gives zeros.
void gather_cache(const Context& context, const CacheView& cache, const IdView& slots,
                  const MutableMatrixView& out);

}  // namespace blockscale::attention
