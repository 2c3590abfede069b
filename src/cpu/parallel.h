// The one use of OpenMP. Under PyTorch its runtime is PyTorch's, so the two share their threads.
#pragma once

#include <omp.h>

#include <memory>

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

// Within a body, below thread_count().
inline int thread_index() { return omp_get_thread_num(); }

// Calls body(row, buffer), where `buffer` is the thread's own and has room for `floats`.
template <class Body>
void for_each_row(const Context& context, int64_t rows, int64_t floats, const Body& body) {
  const int64_t grain = row_grain(floats);
  const int64_t stride = round_up(floats, 16);
  // A task's own buffer, if there are fewer tasks than threads.
  const int64_t tasks = ceil_div(rows, grain);
  const bool by_task = tasks < thread_count(context);
  const auto buffers =
      std::make_unique_for_overwrite<float[]>((by_task ? tasks : thread_count(context)) * stride);
  parallel_for(context, rows, grain, [&](int64_t begin, int64_t end) {
    float* buffer = buffers.get() + (by_task ? begin / grain : thread_index()) * stride;
    for (int64_t row = begin; row < end; ++row) body(row, buffer);
  });
}

}  // namespace blockscale::cpu
