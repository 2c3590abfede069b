#include <bit>

#include "core/indexer/ragged.h"
#include "core/scratch.h"
#include "ops/dispatch.h"
#include "ops/indexer_checks.h"

namespace blockscale::indexer {
namespace {

constexpr int kAlignment = 16;

void check_queries(const Checks& checks, const RawQueries& q, Inputs& inputs) {
  constexpr int kStep = kAlignment / sizeof(uint16_t);
  const int64_t tokens = q.weights.rows;
  const int64_t heads = q.weights.columns;
  checks.view("weights", q.weights);
  check_count(checks, "the number of tokens", tokens, kMaxRows);
  checks.require(heads > 0 && heads <= kMaxRawHeads && heads % 8 == 0,
                 "q must have a multiple of 8 heads, up to ", kMaxRawHeads, ", got ", heads);
  checks.memory("q", q.values, tokens, kAlignment);
  checks.require(tokens == 0 || (q.token_stride >= 0 && q.head_stride >= 0 &&
                                 (q.token_stride | q.head_stride) % kStep == 0),
                 "q must have strides that are multiples of ", kStep, " and not negative, got ",
                 q.token_stride, " and ", q.head_stride);
  inputs.add("weights", extent(q.weights));
  inputs.add("q", grid_extent(q.values, sizeof(uint16_t),
                              {{tokens, q.token_stride}, {heads, q.head_stride}, {kKeySize, 1}}));

  checks.view("rope", q.rope);
  checks.require(q.rope.dtype == DType::kFloat32, "rope must be float32");
  checks.require(q.rope.rows > 0 && q.rope.columns == attention::kRotarySize,
                 "rope must have shape [positions, 64] with at least one position, got [",
                 q.rope.rows, ", ", q.rope.columns, "]");
  checks.require(rows_are_aligned(q.rope, kAlignment), "rope must have rows aligned to ",
                 kAlignment, " bytes, got address ", q.rope.data, " and a stride of ",
                 q.rope.row_stride);
  inputs.add("rope", extent(q.rope));
}

void check_tokens(const Checks& checks, const attention::Tokens& tokens, int64_t count,
                  Inputs& inputs) {
  const auto check = [&](const char* name, const IdView& ids) {
    checks.view(name, ids, {count, 1});
    inputs.add(name, extent(ids, {count, 1}));
  };
  check("positions", tokens.positions);
  if (tokens.window_slots.data != nullptr) check("window_slots", tokens.window_slots);
  if (tokens.requests != nullptr) inputs.add_numbers("requests", tokens.requests, count);
}

void check_table(const Checks& checks, const char* name, const attention::PageTable& table,
                 Inputs& inputs) {
  checks.dimensions(name, table.requests, table.width);
  checks.require(table.stride >= 0, name, " must not have a negative stride, got ", table.stride);
  checks.memory(name, table.pages, table.requests * table.width, sizeof(std::int32_t));
  inputs.add(name, grid_extent(table.pages, sizeof(std::int32_t),
                               {{table.requests, table.stride}, {table.width, 1}}));
}

void check_pages(const Checks& checks, const Ragged& ragged, Inputs& inputs) {
  using attention::kMaxPageSize, attention::kMinPageSize;
  const int64_t tokens = ragged.q.weights.rows;
  const int64_t requests = ragged.table.requests;
  checks.require(ragged.cache.format == KeyFormat::kFp8, "cache must hold FP8 keys, got MXFP4");
  inputs.add("cache", check_cache(checks, ragged.cache));
  check_table(checks, "block_table", ragged.table, inputs);
  check_table(checks, "slot_table", ragged.slot_table, inputs);
  checks.require(ragged.tokens.requests != nullptr || requests >= tokens,
                 "block_table must have a row for each of the ", tokens,
                 " tokens unless requests are given, got ", requests);
  checks.require(ragged.slot_table.requests == requests,
                 "slot_table must have a row for each of the ", requests,
                 " requests of block_table, got ", ragged.slot_table.requests);
  checks.require(ragged.page_size >= kMinPageSize && ragged.page_size <= kMaxPageSize &&
                     std::has_single_bit(static_cast<unsigned>(ragged.page_size)),
                 "page_size must be a power of two from ", kMinPageSize, " to ", kMaxPageSize,
                 ", got ", ragged.page_size);
  checks.require(ragged.ratio > 0, "ratio must be positive, got ", ragged.ratio);
  check_count(checks, "max_len", ragged.max_len, kMaxDimension);
}

void check_lists(const Checks& checks, const SlotLists& out, int64_t tokens, Inputs& inputs) {
  check_count(checks, "k", out.k, kMaxSelected);
  check_output_rows(checks, "out", out.slots, {tokens, out.k}, out.stride, inputs);
  check_output_rows(checks, "lengths_out", out.lengths, {tokens, 1}, 1, inputs);
}

}  // namespace

void select_slots(const Context& context, const Ragged& arguments, const SlotLists& out,
                  int64_t workspace_bytes) {
  const Checks checks("select_slots", context);
  Inputs inputs(checks);
  const attention::PageTable& table = arguments.table;
  const int64_t tokens = arguments.q.weights.rows;
  check_queries(checks, arguments.q, inputs);
  check_tokens(checks, arguments.tokens, tokens, inputs);
  check_pages(checks, arguments, inputs);
  check_lists(checks, out, tokens, inputs);

  // With k = 0 every list is empty, as if there were no keys.
  const int64_t limit =
      std::min({out.k == 0 ? 0 : arguments.max_len, table.width * arguments.cache.page_keys,
                arguments.slot_table.width * arguments.page_size});
  const bool has_logits = limit > out.k && table.requests > 0;
  const int64_t row_bytes = has_logits ? limit * int64_t{sizeof(float)} : 0;
  checks.require(workspace_bytes >= row_bytes, "workspace_bytes must be at least ", row_bytes,
                 ", for one row of logits, got ", workspace_bytes);
  const Options options = get_options();
  if (tokens == 0) return;

  const int64_t chunk = has_logits ? smaller(tokens, workspace_bytes / row_bytes) : tokens;
  const KeySource keys = paged_keys(arguments.cache, {table.pages, 1, table.width, table.stride});
  const auto factor = static_cast<float>(
      1 / std::sqrt(static_cast<double>(kKeySize * arguments.q.weights.columns)));
  const int page_shift = std::countr_zero(static_cast<unsigned>(arguments.page_size));
  const auto run_chunks = [&](void* workspace) {
    auto* logits = static_cast<float*>(workspace);
    for (int64_t first = 0; first < tokens; first += chunk) {
      const RaggedRows rows{arguments.tokens,
                            static_cast<int>(first),
                            static_cast<int>(smaller(chunk, tokens - first)),
                            static_cast<int>(table.requests),
                            arguments.ratio,
                            static_cast<int>(limit),
                            static_cast<int>(out.k)};
      if (has_logits) {
        dispatch(context,
                 RaggedLogitsProblem{rows, arguments.q, factor, keys, arguments.precision, logits},
                 options);
      }
      dispatch(context, RaggedTopKProblem{rows, logits, arguments.slot_table, page_shift, out},
               options);
    }
  };
  dispatch(context, ScratchProblem{chunk * row_bytes, run_chunks}, options);
}

}  // namespace blockscale::indexer
