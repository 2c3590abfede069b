#include <utility>

#include "core/attention/sparse.h"
#include "ops/attention_cache_checks.h"
#include "ops/dispatch.h"
#include "ops/indexer_checks.h"

namespace blockscale::attention {
namespace {

using indexer::check_count;

// Checks the operands one by one, and that no result overlaps another operand. Caches are exempt
// from that, since an engine's pages may have any other memory between them.
class Operands {
 public:
  Operands(const Checks& checks, const Sparse& arguments)
      : checks_(checks), places_(checks), tokens_(arguments.token_count), heads_(arguments.heads) {}

  void add_inputs(const Sparse& arguments) {
    places_.add("q", heads("q", arguments.q));
    source(arguments.source, {"cache", "slots", "lengths", "page_table", "ratio", "window"});
    source(arguments.extra, {"extra_cache", "extra_slots", "extra_lengths", "extra_page_table",
                             "extra_ratio", "extra_window"});
    if (arguments.sink != nullptr) places_.add("sink", floats("sink", arguments.sink, heads_));
    checks_.require(is_finite(arguments.scale), "scale must be finite, got ", arguments.scale);
    checks_.require(is_finite(arguments.norm_eps) && arguments.norm_eps >= 0,
                    "norm_eps must be finite and not negative, got ", arguments.norm_eps);

    const bool rotates = arguments.prepare_q || arguments.unrotate;
    if (rotates) {
      const MatrixView& rope = arguments.rope;
      checks_.require(rope.rows > 0, "rope must have a row for prepare_q and unrotate");
      rows("rope", rope, DType::kFloat32, kRotarySize);
    }
    const Tokens& tokens = arguments.tokens;
    if (rotates || is_derived(arguments.source) || is_derived(arguments.extra)) {
      checks_.require(tokens_ == 0 || tokens.positions.data != nullptr,
                      "positions must be given for a page table, prepare_q and unrotate");
      ids("positions", tokens.positions, {tokens_, 1});
    }
    if (tokens.requests != nullptr) places_.add_numbers("requests", tokens.requests, tokens_);
    if (tokens.window_slots.data != nullptr) ids("window_slots", tokens.window_slots, {tokens_, 1});
  }

  void add_results(const SparseOut& results) {
    checks_.require(tokens_ == 0 || results.out.data != nullptr || results.fp8.codes != nullptr,
                    "out or fp8 must have data");
    if (const MutableHeadsView& out = results.out; out.data != nullptr) {
      const Extent written = heads("out", {out.data, out.token_stride, out.head_stride});
      checks_.output_stack("out",
                           {out.data, DType::kBFloat16, tokens_, kEntrySize, out.token_stride},
                           heads_, out.head_stride);
      places_.add_output("out", written);
    }
    if (results.fp8.codes != nullptr) fp8(results.fp8);
    for (const auto& [name, data] :
         {std::pair{"lse", results.lse}, {"max_logits", results.max_logits}}) {
      if (data != nullptr) places_.add_output(name, floats(name, data, tokens_ * heads_));
    }
  }

 private:
  struct Names {
    const char* cache;
    const char* slots;
    const char* lengths;
    const char* table;
    const char* ratio;
    const char* window;
  };

  Extent heads(const char* name, const HeadsView& view) const {
    checks_.memory(name, view.data, tokens_, 16);
    checks_.require(view.token_stride >= 0 && view.token_stride % 8 == 0 && view.head_stride >= 0 &&
                        view.head_stride % 8 == 0,
                    name, " must have strides that are multiples of 8 and not negative, got ",
                    view.token_stride, " and ", view.head_stride);
    return grid_extent(view.data, 2,
                       {{tokens_, view.token_stride}, {heads_, view.head_stride}, {kEntrySize, 1}});
  }

  Extent floats(const char* name, const float* data, int64_t count) const {
    checks_.memory(name, data, count, sizeof(float));
    return extent(data, count, sizeof(float));
  }

  void ids(const char* name, const IdView& view, Shape shape) {
    checks_.view(name, view, shape);
    places_.add(name, extent(view, shape));
  }

  void rows(const char* name, const MatrixView& view, DType dtype, int64_t columns) {
    checks_.view(name, view);
    checks_.has_shape(name, view, view.rows, columns);
    checks_.require(view.dtype == dtype, name, " must be ",
                    dtype == DType::kFloat32 ? "float32" : "bfloat16");
    checks_.require(view.rows == 0 || rows_are_aligned(view, 16), name,
                    " must have rows that are aligned to 16 bytes");
    places_.add(name, extent(view));
  }

  void source(const Source& source, const Names& names) {
    check_cache(checks_, names.cache, source.cache);
    if (is_plain(source)) {
      checks_.require(source.cache.pages == 0, names.cache, " must be paged or plain, not both");
      rows(names.cache, source.plain, DType::kBFloat16, kEntrySize);
    }
    checks_.require(source.ratio >= 1, names.ratio, " must be at least 1, got ", source.ratio);
    check_count(checks_, names.window, source.window, kMaxDimension);
    if (is_derived(source)) {
      page_table(source, names);
      return;
    }
    checks_.dimensions(names.slots, tokens_, source.width);
    ids(names.slots, source.slots, {tokens_, source.width});
    if (source.lengths != nullptr) places_.add_numbers(names.lengths, source.lengths, tokens_);
  }

  void page_table(const Source& source, const Names& names) {
    checks_.require(!is_plain(source), names.cache, " must have pages for ", names.table);
    checks_.require(source.width == 0 && source.lengths == nullptr, names.table,
                    " must come without ", names.slots, " and ", names.lengths);
    const PageTable& table = source.table;
    checks_.dimensions(names.table, table.requests, table.width);
    ids(names.table, {table.pages, IdType::kInt32, table.stride}, {table.requests, table.width});
  }

  void fp8(const MutableFp8View& view) {
    const int64_t columns = heads_ * kEntrySize;
    checks_.has_shape("fp8", view, tokens_, columns);
    checks_.view("fp8", view);
    checks_.require(view.block_rows == 1 && view.block_columns == 128 &&
                        view.scale_type == ScaleType::kFloat32 && view.global_scale.data == nullptr,
                    "fp8 must have blocks of 1 x 128, float32 scales and no global scale");
    checks_.require(is_aligned(view.codes, 16) && (tokens_ <= 1 || view.code_row_stride % 16 == 0),
                    "fp8 must have rows that are aligned to 16 bytes");
    places_.add_output("fp8's codes",
                       grid_extent(view.codes, 1, {{tokens_, view.code_row_stride}, {columns, 1}}));
    places_.add_output("fp8's scales", grid_extent(view.scales, sizeof(float),
                                                   {{tokens_, view.scale_row_stride},
                                                    {columns / 128, view.scale_column_stride}}));
  }

  const Checks& checks_;
  indexer::Inputs places_;
  int64_t tokens_;
  int64_t heads_;
};

}  // namespace

void sparse(const Context& context, const Sparse& arguments, const SparseOut& out) {
  const Checks checks("attention.sparse", context);
  check_count(checks, "the number of tokens", arguments.token_count, kMaxDimension);
  const int heads = arguments.heads;
  checks.require(heads > 0 && heads <= kMaxHeads && heads % kHeadStep == 0, "q must have from ",
                 kHeadStep, " to ", kMaxHeads, " heads, a multiple of ", kHeadStep, ", got ",
                 heads);
  Operands operands(checks, arguments);
  operands.add_inputs(arguments);
  operands.add_results(out);
  if (arguments.token_count > 0) dispatch(context, SparseProblem{arguments, out});
}

}  // namespace blockscale::attention
