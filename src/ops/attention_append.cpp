#include <string>

#include "core/attention/append.h"
#include "ops/attention_cache_checks.h"
#include "ops/dispatch.h"
#include "ops/indexer_checks.h"

namespace blockscale::attention {
namespace {

constexpr int kAlignment = 16;

void check_matrix(const Checks& checks, const std::string& name, const MatrixView& view) {
  checks.view(name.c_str(), view);
  checks.require(view.rows == 0 || rows_are_aligned(view, kAlignment), name,
                 " must have rows aligned to 16 bytes, got address ", view.data,
                 " and a stride of ", view.row_stride);
}

void check_floats(const Checks& checks, const std::string& name, const MatrixView& view) {
  check_matrix(checks, name, view);
  checks.require(view.dtype == DType::kFloat32, name, " must be float32");
}

void check_rows(const Checks& checks, const std::string& name, const MatrixView& view,
                Shape least) {
  checks.require(view.rows >= least.rows && view.columns == least.columns, name, " must have ",
                 least.columns, " columns and at least ", least.rows, " rows, got shape [",
                 view.rows, ", ", view.columns, "]");
}

void check_norm(const Checks& checks, const std::string& part, const MatrixView& weight,
                int width) {
  const std::string name = part + ".norm_weight";
  check_matrix(checks, name, weight);
  checks.has_shape(name.c_str(), weight, 1, width);
}

void check_state(const Checks& checks, const std::string& name, const StateView& state,
                 int columns) {
  check_pages(checks, name.c_str(), state.pages, state.page_size);
  checks.memory(name.c_str(), state.rows, state.pages, kAlignment);
  const int64_t page = int64_t{state.page_size} * columns;
  checks.require(state.pages <= 1 || (state.page_stride >= page && state.page_stride % 4 == 0),
                 name, " must have a page stride of at least ", page,
                 " that is a multiple of 4, got ", state.page_stride);
}

void check_table(const Checks& checks, const std::string& name, const PageTable& table) {
  checks.dimensions(name.c_str(), table.requests, table.width);
  checks.memory(name.c_str(), table.pages, table.requests * table.width, sizeof(std::int32_t));
  checks.require(table.stride >= 0, name, " must not have a negative stride, got ", table.stride);
}

// Returns the ratio.
int check_pooling(const Checks& checks, const std::string& part, const Pooling& pooling,
                  const Append& arguments, int width) {
  const int64_t tokens = arguments.token_count;
  check_floats(checks, part + ".ape", pooling.ape);
  const auto ratio = static_cast<int>(pooling.ape.rows);
  const bool may_be_long = width == kEntrySize;
  checks.require(ratio == kShortRatio || (may_be_long && ratio == kLongRatio), part,
                 ".ape must have a row for each token of an entry, 4", may_be_long ? " or 128" : "",
                 ", got ", ratio);
  const int columns = state_columns(ratio, width);
  checks.has_shape((part + ".ape").c_str(), pooling.ape, ratio, columns / 2);
  check_floats(checks, part + ".product", pooling.product);
  check_rows(checks, part + ".product", pooling.product, {tokens, columns});
  check_norm(checks, part, pooling.norm_weight, width);
  check_state(checks, part + ".state", pooling.state, columns);
  check_table(checks, part + ".state_table", pooling.state_table);
  checks.require(arguments.tokens.requests != nullptr || pooling.state_table.requests >= tokens,
                 part, ".state_table must have a row for each of the ", tokens,
                 " tokens unless requests are given, got ", pooling.state_table.requests);
  checks.view((part + ".state_slots").c_str(), pooling.state_slots, {tokens, 1});
  checks.view((part + ".slots").c_str(), pooling.slots, {tokens, 1});
  return ratio;
}

void check_tokens(const Checks& checks, const Append& arguments) {
  const int64_t count = arguments.token_count;
  const Tokens& tokens = arguments.tokens;
  checks.dimensions("positions", count, 1);
  checks.view("positions", tokens.positions, {count, 1});
  if (tokens.requests != nullptr)
    checks.memory("requests", tokens.requests, count, sizeof(std::int32_t));
  if (arguments.window || tokens.window_slots.data != nullptr)
    checks.view("window_slots", tokens.window_slots, {count, 1});
  check_floats(checks, "rope", arguments.rope);
  check_rows(checks, "rope", arguments.rope, {1, kRotarySize});
}

}  // namespace

void append(const Context& context, const Append& arguments) {
  const Checks checks("attention.append", context);
  check_tokens(checks, arguments);
  checks.require(is_finite(arguments.norm_eps) && arguments.norm_eps >= 0,
                 "norm_eps must be finite and not negative, got ", arguments.norm_eps);
  checks.require(arguments.window || arguments.compressor || arguments.indexer,
                 "at least one of window, compressor and indexer must be given");
  AppendProblem problem{};
  problem.token_count = static_cast<int>(arguments.token_count);
  problem.norm_eps = arguments.norm_eps;
  problem.tokens = arguments.tokens;
  problem.rope = arguments.rope;
  if (const auto& window = arguments.window) {
    check_matrix(checks, "window.kv", window->kv);
    check_rows(checks, "window.kv", window->kv, {arguments.token_count, kEntrySize});
    check_norm(checks, "window", window->norm_weight, kEntrySize);
    check_cache(checks, "window.cache", read_only(window->cache));
    problem.window = *window;
  }
  if (const auto& compressor = arguments.compressor) {
    problem.ratio = check_pooling(checks, "compressor", compressor->pooling, arguments, kEntrySize);
    check_cache(checks, "compressor.cache", read_only(compressor->cache));
    problem.poolings[0] = compressor->pooling;
    problem.cache = compressor->cache;
  }
  if (const auto& keys = arguments.indexer) {
    checks.require(problem.ratio != kLongRatio,
                   "indexer must not come with a compressor of ratio 128, whose layers have none");
    problem.ratio = check_pooling(checks, "indexer", keys->pooling, arguments, indexer::kKeySize);
    checks.require(keys->cache.format == indexer::KeyFormat::kFp8,
                   "indexer.cache must be FP8, got MXFP4");
    indexer::check_cache(checks, indexer::read_only(keys->cache));
    problem.poolings[1] = keys->pooling;
    problem.key_cache = keys->cache;
  }
  if (problem.token_count > 0) dispatch(context, problem);
}

}  // namespace blockscale::attention
