// The operator of sparse attention. What each token has one of comes as a column [T, 1].
#include <algorithm>

#include "attention_cache.h"
#include "tensors.h"

namespace blockscale::bindings {
namespace {

using attention::kEntrySize;
using std::int64_t;

// A number that an int cannot hold stays one that the library refuses.
int narrowed(int64_t number) {
  return static_cast<int>(std::clamp<int64_t>(number, -1, kMaxDimension + 1));
}

attention::MutableHeadsView heads_view(const Call& call, const char* name, const Tensor& tensor,
                                       const attention::Sparse& sizes) {
  call.require(tensor.scalar_type() == ScalarType::BFloat16 &&
                   tensor.size(0) == sizes.token_count && tensor.size(2) == kEntrySize,
               name, "be bfloat16 [T, H, 512]", tensor);
  const MutableMatrixView first = call.matrix(name, {tensor, 1});
  const int64_t head_stride = call.step(name, {tensor, 1}, sizes.heads);
  return {first.data, first.rows > 1 ? first.row_stride : sizes.heads * head_stride, head_stride};
}

float* floats(const Call& call, const char* name, const OptionalTensor& tensor, int64_t count) {
  return tensor ? static_cast<float*>(call.contiguous(name, *tensor, ScalarType::Float, count))
                : nullptr;
}

struct SourceTensors {
  const char* name;
  Entry cache;
  Entry slots;
  Entry lengths;
  Entry table;
  int64_t ratio;
  int64_t window;
};

attention::Source make_source(const Call& call, const SourceTensors& given, int64_t tokens) {
  attention::Source source{.ratio = narrowed(given.ratio), .window = narrowed(given.window)};
  if (!given.cache) return source;
  if (given.cache.dim() == 2) {
    source.plain = read_only(call.matrix(given.name, given.cache));
  } else {
    source.cache = read_only(attention_cache(call, given.name, given.cache.whole()));
  }
  if (given.slots) {
    call.require(given.slots.dim() == 2, "slots", "have two dimensions", given.slots);
    source.width = given.slots.size(1);
    source.slots = call.ids("slots", given.slots, tokens, source.width);
  }
  source.lengths = call.numbers("lengths", given.lengths, tokens);
  if (given.table) {
    const auto table = call.rows<std::int32_t>("page_table", given.table, -1, -1);
    source.table = {table.data, table.count, table.columns, table.stride};
  }
  return source;
}

void sparse_op(const OptionalTensor& out, const OptionalTensor& codes, const OptionalTensor& scales,
               const OptionalTensor& lse, const OptionalTensor& max_logits, const Tensor& q,
               const Tensor& cache, const OptionalTensor& slots, const OptionalTensor& lengths,
               const OptionalTensor& table, int64_t ratio, int64_t window,
               const OptionalTensor& extra_cache, const OptionalTensor& extra_slots,
               const OptionalTensor& extra_lengths, const OptionalTensor& extra_table,
               int64_t extra_ratio, int64_t extra_window, const OptionalTensor& sink,
               const OptionalTensor& positions, const OptionalTensor& requests,
               const OptionalTensor& window_slots, const OptionalTensor& rope, double scale,
               bool prepare_q, double norm_eps, bool unrotate) {
  const Call call("attention.sparse", q);
  for (const Entry heads : {Entry(q), Entry(out)})
    call.require(!heads || heads.dim() == 3, "q and out", "have three dimensions", heads);
  attention::Sparse arguments;
  const int64_t tokens = q.size(0);
  arguments.token_count = tokens;
  arguments.heads = narrowed(q.size(1));
  const attention::MutableHeadsView queries = heads_view(call, "q", q, arguments);
  arguments.q = {queries.data, queries.token_stride, queries.head_stride};
  arguments.source =
      make_source(call, {"cache", cache, slots, lengths, table, ratio, window}, tokens);
  arguments.extra = make_source(call,
                                {"extra_cache", extra_cache, extra_slots, extra_lengths,
                                 extra_table, extra_ratio, extra_window},
                                tokens);
  arguments.sink = floats(call, "sink", sink, arguments.heads);
  arguments.scale = static_cast<float>(scale);
  arguments.tokens = {call.ids("positions", positions, tokens, 1),
                      call.numbers("requests", requests, tokens),
                      call.ids("window_slots", window_slots, tokens, 1)};
  if (rope) arguments.rope = read_only(call.matrix("rope", rope));
  arguments.prepare_q = prepare_q;
  arguments.norm_eps = static_cast<float>(norm_eps);
  arguments.unrotate = unrotate;

  attention::SparseOut results;
  if (out) results.out = heads_view(call, "out", *out, arguments);
  if (codes) results.fp8 = call.fp8("fp8", codes, scales, {1, 128, 1});
  results.lse = floats(call, "lse", lse, tokens * arguments.heads);
  results.max_logits = floats(call, "max_logits", max_logits, tokens * arguments.heads);
  attention::sparse(call.context(), arguments, results);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def(
      "attention_sparse(Tensor(a!)? out, Tensor(b!)? codes, Tensor(c!)? scales, Tensor(d!)? lse,"
      " Tensor(e!)? max_logits, Tensor q, Tensor cache, Tensor? slots, Tensor? lengths,"
      " Tensor? table, SymInt ratio, SymInt window, Tensor? extra_cache, Tensor? extra_slots,"
      " Tensor? extra_lengths, Tensor? extra_table, SymInt extra_ratio, SymInt extra_window,"
      " Tensor? sink, Tensor? positions, Tensor? requests, Tensor? window_slots, Tensor? rope,"
      " float scale, bool prepare_q, float norm_eps, bool unrotate) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("attention_sparse", TORCH_BOX(&sparse_op));
}

}  // namespace blockscale::bindings
