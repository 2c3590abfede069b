// Operators that write and gather the attention's entries.
#include "attention_cache.h"

#include "blockscale/attention_cache.h"

namespace blockscale::bindings {
namespace {

void write_op(const Tensor& cache, const Tensor& entries, const Tensor& slots) {
  const Call call("attention.write_cache", cache);
  const MatrixView rows = read_only(call.matrix("entries", entries));
  attention::write_cache(call.context(), attention_cache(call, "cache", cache), rows,
                         call.ids("slots", slots, rows.rows, 1));
}

void gather_op(const Tensor& out, const Tensor& cache, const Tensor& slots) {
  const Call call("attention.gather_cache", cache);
  const MutableMatrixView rows = call.matrix("out", out);
  attention::gather_cache(call.context(), read_only(attention_cache(call, "cache", cache)),
                          call.ids("slots", slots, rows.rows, 1), rows);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def("attention_write_cache(Tensor(a!) cache, Tensor entries, Tensor slots) -> ()");
  library.def("attention_gather_cache(Tensor(a!) out, Tensor cache, Tensor slots) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("attention_write_cache", TORCH_BOX(&write_op));
  library.impl("attention_gather_cache", TORCH_BOX(&gather_op));
}

}  // namespace blockscale::bindings
