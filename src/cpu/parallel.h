// The one use of OpenMP. Under PyTorch its runtime is PyTorch's, so the two share their threads.
#pragma once

#include <omp.h>

#include "blockscale/context.h"
#include "core/base.h"

namespace blockscale::cpu {

inline int thread_count(const Context& context) {
  return context.threads > 0 ? context.threads : omp_get_max_threads();
}

// Calls body(begin, end) on runs of `grain` that cover [0, count). `body` must not throw.
template <class Body>
void parallel_for(const Context& context, int64_t count, int64_t grain, const Body& body) {
#pragma omp parallel for schedule(dynamic) num_threads(thread_count(context)) if (count > grain)
  for (int64_t begin = 0; begin < count; begin += grain) body(begin, smaller(begin + grain, count));
}

// As many rows as are worth a thread's while.
inline int64_t row_grain(int64_t columns) {
  return ceil_div(int64_t{1} << 15, larger<int64_t>(columns, 1));
}

}  // namespace blockscale::cpu
