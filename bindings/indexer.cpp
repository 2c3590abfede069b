// Operators for the sparse-attention indexer. Scales travel as rows of four bytes.
#include <string>
#include <utility>

#include "tensors.h"

namespace blockscale::bindings {
namespace {

using namespace blockscale::indexer;
using std::int64_t;

KeyFormat format_of(int64_t bytes) {
  return bytes == code_bytes(KeyFormat::kMxfp4) ? KeyFormat::kMxfp4 : KeyFormat::kFp8;
}

MutableCacheView cache_view(const Call& call, const Tensor& cache) {
  const Rows<std::uint8_t> pages = call.rows<std::uint8_t>("cache", cache, -1, -1);
  const bool is_fp8 = pages.columns % page_bytes(KeyFormat::kFp8, kShortPageKeys) == 0;
  const KeyFormat format = is_fp8 ? KeyFormat::kFp8 : KeyFormat::kMxfp4;
  const int keys = pages.columns == page_bytes(format) ? kPageKeys : kShortPageKeys;
  call.require(pages.columns == page_bytes(format, keys), "cache", "have whole pages", cache);
  return {format, pages.data, pages.count, pages.stride, keys};
}

MutableKeysView keys_view(const Call& call, const Tensor& codes, const Tensor& scales) {
  const Rows<std::uint8_t> keys = call.rows<std::uint8_t>("keys", codes, -1, -1);
  const KeyFormat format = format_of(keys.columns);
  call.require(keys.columns == code_bytes(format), "keys", "have 128 values each", codes);
  const Rows<std::uint8_t> bytes =
      call.rows<std::uint8_t>("the keys' scales", scales, keys.count, kScaleBytes);
  return {format, keys.count, keys.data, keys.stride, bytes.data, bytes.stride};
}

Queries queries(const Call& call, const Tensor& q, const OptionalTensor& scales,
                const Tensor& weights) {
  Queries result{scales ? KeyFormat::kMxfp4 : KeyFormat::kFp8,
                 read_only(call.matrix("weights", weights))};
  const int64_t rows = result.weights.rows;
  const int64_t heads = result.weights.columns;
  const Rows<std::uint8_t> first =
      call.rows<std::uint8_t>("q", {q, 0}, heads, code_bytes(result.format));
  result.codes = first.data;
  result.head_stride = first.stride;
  result.row_stride = call.step("q", {q, 0}, rows);
  if (scales) {
    result.scales = static_cast<std::uint8_t*>(
        call.contiguous("q's scales", *scales, ScalarType::Byte, rows * heads * kScaleBytes));
  }
  return result;
}

BlockTable table_view(const Call& call, const OptionalTensor& table, int64_t rows) {
  if (!table) return {};
  const Rows<std::int32_t> pages = call.rows<std::int32_t>("block_table", table, -1, -1);
  call.require(rows == 0 || (pages.count > 0 && rows % pages.count == 0), "block_table",
               "have a row for each row, or for each equal run of them", table);
  return {pages.data, rows == 0 ? 1 : rows / pages.count, pages.columns, pages.stride};
}

Selection selection(const Call& call, const Tensor& out, const OptionalTensor& slots,
                    int64_t rows) {
  const Rows<std::int32_t> positions = call.rows<std::int32_t>("out", out, rows, -1);
  if (!slots) return {positions.columns, positions.data, positions.stride};
  const Rows<std::int32_t> places =
      call.rows<std::int32_t>("slots_out", slots, rows, positions.columns);
  return {positions.columns, positions.data, positions.stride, places.data, places.stride};
}

void write_cache_op(const Tensor& cache, const Tensor& keys, const Tensor& slots, bool pow2_scales,
                    double amax_floor) {
  const Call call("write_cache", cache);
  const MatrixView values = read_only(call.matrix("keys", keys));
  write_cache(call.context(), cache_view(call, cache), values,
              call.ids("slots", slots, values.rows, 1),
              {pow2_scales, static_cast<float>(amax_floor)});
}

void gather_cache_op(const Tensor& codes, const Tensor& scales, const Tensor& cache,
                     const Tensor& slots) {
  const Call call("gather_cache", cache);
  const MutableKeysView out = keys_view(call, codes, scales);
  gather_cache(call.context(), read_only(cache_view(call, cache)),
               call.ids("slots", slots, out.count, 1), out);
}

void top_k_op(const Tensor& out, const OptionalTensor& slots, const Tensor& logits,
              const OptionalTensor& starts, const Tensor& ends, const OptionalTensor& table,
              bool has_short_pages) {
  const Call call("top_k", logits);
  const MatrixView values = read_only(call.matrix("logits", logits));
  top_k(
      call.context(),
      {values, call.numbers("starts", starts, values.rows), call.numbers("ends", ends, values.rows),
       table_view(call, table, values.rows), has_short_pages ? kShortPageKeys : kPageKeys},
      selection(call, out, slots, values.rows));
}

// With a workspace size, `out` gets the selection; else the logits.
void paged_op(const Tensor& out, const OptionalTensor& slots, const Tensor& q,
              const OptionalTensor& q_scales, const Tensor& weights, bool is_fast,
              const Tensor& cache, const Tensor& lengths, const Tensor& table, int64_t max_len,
              bool fill, std::optional<int64_t> workspace_bytes) {
  const Call call(workspace_bytes ? "paged_select" : "paged_logits", out);
  const Queries view = queries(call, q, q_scales, weights);
  const int64_t rows = view.weights.rows;
  const Paged paged{view,
                    read_only(cache_view(call, cache)),
                    call.numbers("lengths", lengths, rows),
                    table_view(call, table, rows),
                    max_len,
                    is_fast ? Precision::kFast : Precision::kExact};
  if (workspace_bytes)
    return paged_select(call.context(), paged, selection(call, out, slots, rows), *workspace_bytes);
  paged_logits(call.context(), paged, {call.matrix("out", out), fill});
}

void unpaged_op(const Tensor& out, const Tensor& q, const OptionalTensor& q_scales,
                const Tensor& weights, bool is_fast, const Tensor& codes, const Tensor& scales,
                const Tensor& starts, const Tensor& ends, bool from_starts, bool fill,
                std::optional<int64_t> workspace_bytes) {
  const Call call(workspace_bytes ? "select" : "logits", out);
  const Queries view = queries(call, q, q_scales, weights);
  const int64_t rows = view.weights.rows;
  const Unpaged unpaged{view, read_only(keys_view(call, codes, scales)),
                        call.numbers("starts", starts, rows), call.numbers("ends", ends, rows),
                        is_fast ? Precision::kFast : Precision::kExact};
  if (workspace_bytes)
    return select(call.context(), unpaged, selection(call, out, {}, rows), *workspace_bytes);
  logits(call.context(), unpaged, {call.matrix("out", out), fill}, from_starts);
}

attention::PageTable page_table(const Call& call, const char* name, const Tensor& table) {
  const Rows<std::int32_t> pages = call.rows<std::int32_t>(name, table, -1, -1);
  return {pages.data, pages.count, pages.columns, pages.stride};
}

RawQueries raw_queries(const Call& call, const Tensor& q, const Tensor& weights,
                       const Tensor& rope) {
  const MatrixView factors = read_only(call.matrix("weights", weights));
  const MatrixView first = read_only(call.matrix("q", {q, 0}));
  call.require(
      first.dtype == DType::kBFloat16 && first.rows == factors.columns && first.columns == kKeySize,
      "q", "have 128 bfloat16 values for each weight", q);
  return {factors, first.data, call.step("q", {q, 0}, factors.rows), first.row_stride,
          read_only(call.matrix("rope", rope))};
}

int small_number(const char* name, int64_t number) {
  if (!std::in_range<int>(number))
    throw std::invalid_argument(std::string("select_slots: ") + name +
                                " must fit in 32 bits, got " + std::to_string(number));
  return static_cast<int>(number);
}

void select_slots_op(const Tensor& out, const Tensor& lengths, const Tensor& q,
                     const Tensor& weights, const Tensor& rope, const Tensor& positions,
                     const OptionalTensor& requests, const OptionalTensor& window_slots,
                     const Tensor& cache, const Tensor& table, int64_t max_len, int64_t ratio,
                     const Tensor& slot_table, int64_t page_size, bool is_fast,
                     int64_t workspace_bytes) {
  const Call call("select_slots", out);
  const RawQueries view = raw_queries(call, q, weights, rope);
  const int64_t tokens = view.weights.rows;
  const Rows<std::int32_t> slots = call.rows<std::int32_t>("out", out, tokens, -1);
  select_slots(
      call.context(),
      {view,
       {call.ids("positions", positions, tokens, 1), call.numbers("requests", requests, tokens),
        call.ids("window_slots", window_slots, tokens, 1)},
       read_only(cache_view(call, cache)),
       page_table(call, "block_table", table),
       max_len,
       small_number("ratio", ratio),
       page_table(call, "slot_table", slot_table),
       small_number("page_size", page_size),
       is_fast ? Precision::kFast : Precision::kExact},
      {slots.columns, slots.data, slots.stride,
       static_cast<std::int32_t*>(
           call.contiguous("lengths_out", lengths, ScalarType::Int, tokens))},
      workspace_bytes);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) {
  const std::string q = "Tensor q, Tensor? q_scales, Tensor weights, bool is_fast, ";
  library.def(
      "write_cache(Tensor(a!) cache, Tensor keys, Tensor slots, bool pow2_scales, float "
      "amax_floor) -> ()");
  library.def(
      "gather_cache(Tensor(a!) codes, Tensor(b!) scales, Tensor cache, Tensor slots) -> ()");
  library.def(
      "top_k(Tensor(a!) out, Tensor(b!)? slots, Tensor logits, Tensor? starts, Tensor ends, "
      "Tensor? table, bool has_short_pages=False) -> ()");
  library.def(("paged_indexer(Tensor(a!) out, Tensor(b!)? slots, " + q +
               "Tensor cache, Tensor lengths, Tensor table, SymInt max_len, bool fill, SymInt? "
               "workspace_bytes) -> ()")
                  .c_str());
  library.def(
      ("unpaged_indexer(Tensor(a!) out, " + q +
       "Tensor codes, Tensor scales, Tensor starts, Tensor ends, bool from_starts, bool fill,"
       " SymInt? workspace_bytes) -> ()")
          .c_str());
  library.def(
      "select_slots(Tensor(a!) out, Tensor(b!) lengths, Tensor q, Tensor weights, Tensor rope, "
      "Tensor positions, Tensor? requests, Tensor? window_slots, Tensor cache, Tensor table, "
      "SymInt max_len, SymInt ratio, Tensor slot_table, SymInt page_size, bool is_fast, "
      "SymInt workspace_bytes) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(blockscale, CompositeExplicitAutograd, library) {
  library.impl("write_cache", TORCH_BOX(&write_cache_op));
  library.impl("gather_cache", TORCH_BOX(&gather_cache_op));
  library.impl("top_k", TORCH_BOX(&top_k_op));
  library.impl("paged_indexer", TORCH_BOX(&paged_op));
  library.impl("unpaged_indexer", TORCH_BOX(&unpaged_op));
  library.impl("select_slots", TORCH_BOX(&select_slots_op));
}

}  // namespace blockscale::bindings
