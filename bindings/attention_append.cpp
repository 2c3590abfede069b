// The operator that appends tokens to a layer's caches. A part is absent if its first tensor is.
#include "blockscale/attention_append.h"

#include "attention_cache.h"

namespace blockscale::bindings {
namespace {

using std::int64_t;

// The first `count` numbers of a vector.
IdView first_ids(const Call& call, const char* name, Entry ids, int64_t count) {
  const Tensor& tensor = ids.whole();
  require_device(call, name, tensor);
  const bool is_long = tensor.scalar_type() == ScalarType::Long;
  call.require((is_long || tensor.scalar_type() == ScalarType::Int) && tensor.dim() == 1 &&
                   tensor.size(0) >= count,
               name, "have an int32 or int64 for each token", tensor);
  return {tensor.data_ptr(), is_long ? IdType::kInt64 : IdType::kInt32, tensor.stride(0)};
}

attention::Tokens make_tokens(const Call& call, const Tensor& positions,
                              const OptionalTensor& requests, const OptionalTensor& window_slots) {
  const int64_t count = positions.numel();
  attention::Tokens tokens{first_ids(call, "positions", positions, count)};
  if (requests) {
    call.require(requests->numel() >= count, "requests", "have an int32 for each token", requests);
    tokens.requests = call.numbers("requests", requests, requests->numel());
  }
  if (window_slots) tokens.window_slots = first_ids(call, "window_slots", window_slots, count);
  return tokens;
}

struct PoolingTensors {
  Entry product;
  Entry ape;
  Entry norm_weight;
  Entry state;
  Entry state_table;
  Entry state_slots;
  Entry slots;
};

attention::Pooling make_pooling(const Call& call, const PoolingTensors& given, int64_t count) {
  const MatrixView product = read_only(call.matrix("product", given.product));
  const Pages state =
      to_pages(call, "state", given.state.whole(), ScalarType::Float, product.columns);
  const auto table = call.rows<std::int32_t>("state_table", given.state_table, -1, -1);
  return {product,
          read_only(call.matrix("ape", given.ape)),
          read_only(call.row("norm_weight", given.norm_weight)),
          {static_cast<float*>(state.data), state.count, state.rows, state.stride},
          {table.data, table.count, table.columns, table.stride},
          first_ids(call, "state_slots", given.state_slots, count),
          first_ids(call, "slots", given.slots, count)};
}

indexer::MutableCacheView key_cache_view(const Call& call, Entry cache) {
  constexpr int kKeyBytes = indexer::kKeySize + indexer::kScaleBytes;
  const Pages pages = to_pages(call, "indexer.cache", cache.whole(), ScalarType::Byte, kKeyBytes);
  call.require(pages.rows == indexer::kPageKeys, "indexer.cache", "have 64 keys a page", cache);
  return {indexer::KeyFormat::kFp8, static_cast<std::uint8_t*>(pages.data), pages.count,
          pages.stride};
}

void append_op(const Tensor& positions, const Tensor& rope, const OptionalTensor& requests,
               const OptionalTensor& window_slots, const OptionalTensor& kv,
               const OptionalTensor& window_norm, const OptionalTensor& window_cache,
               const OptionalTensor& product, const OptionalTensor& ape, const OptionalTensor& norm,
               const OptionalTensor& state, const OptionalTensor& table,
               const OptionalTensor& state_slots, const OptionalTensor& cache,
               const OptionalTensor& slots, const OptionalTensor& key_product,
               const OptionalTensor& key_ape, const OptionalTensor& key_norm,
               const OptionalTensor& key_state, const OptionalTensor& key_table,
               const OptionalTensor& key_state_slots, const OptionalTensor& key_cache,
               const OptionalTensor& key_slots, double norm_eps) {
  const Call call("attention.append", positions);
  const int64_t count = positions.numel();
  attention::Append arguments{count, make_tokens(call, positions, requests, window_slots),
                              read_only(call.matrix("rope", rope))};
  arguments.norm_eps = static_cast<float>(norm_eps);
  if (kv) {
    arguments.window = {read_only(call.matrix("window.kv", kv)),
                        read_only(call.row("window.norm_weight", window_norm)),
                        attention_cache(call, "window.cache", Entry(window_cache).whole())};
  }
  if (product) {
    arguments.compressor = {
        make_pooling(call, {product, ape, norm, state, table, state_slots, slots}, count),
        attention_cache(call, "compressor.cache", Entry(cache).whole())};
  }
  if (key_product) {
    const PoolingTensors given{key_product, key_ape,         key_norm, key_state,
                               key_table,   key_state_slots, key_slots};
    arguments.indexer = {make_pooling(call, given, count), key_cache_view(call, key_cache)};
  }
  attention::append(call.context(), arguments);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  library.def(
      "attention_append(Tensor positions, Tensor rope, Tensor? requests, Tensor? window_slots,"
      " Tensor? kv, Tensor? window_norm, Tensor(a!)? window_cache,"
      " Tensor? product, Tensor? ape, Tensor? norm, Tensor(b!)? state, Tensor? table,"
      " Tensor? state_slots, Tensor(c!)? cache, Tensor? slots,"
      " Tensor? key_product, Tensor? key_ape, Tensor? key_norm, Tensor(d!)? key_state,"
      " Tensor? key_table, Tensor? key_state_slots, Tensor(e!)? key_cache, Tensor? key_slots,"
      " float norm_eps) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("attention_append", TORCH_BOX(&append_op));
}

}  // namespace blockscale::bindings
