#include "core/scratch.h"
#include "core/stacks.h"
#include "ops/dispatch.h"
#include "ops/indexer_checks.h"

namespace blockscale::indexer {
namespace {

void check_queries(const Checks& checks, const Queries& q, Inputs& inputs) {
  const int64_t rows = q.weights.rows;
  const int64_t heads = q.weights.columns;
  checks.view("weights", q.weights);
  check_count(checks, "the number of rows", rows, kMaxRows);
  checks.require(heads > 0 && heads <= kMaxHeads && heads % 8 == 0,
                 "q must have a multiple of 8 heads, up to ", kMaxHeads, ", got ", heads);
  checks.memory("q", q.codes, rows, 1);
  checks.require(q.row_stride >= 0 && q.head_stride >= 0, "q must not have a negative stride, got ",
                 q.row_stride, " and ", q.head_stride);
  inputs.add("weights", extent(q.weights));
  inputs.add(
      "q", grid_extent(q.codes, 1,
                       {{rows, q.row_stride}, {heads, q.head_stride}, {code_bytes(q.format), 1}}));
  if (q.format == KeyFormat::kFp8) return;
  checks.memory("q's scales", q.scales, rows, 1);
  inputs.add("q", extent(q.scales, rows * heads, kScaleBytes));
}

void check_table(const Checks& checks, const BlockTable& table, int64_t rows, Inputs& inputs) {
  const int64_t each = table.rows_per_sequence;
  checks.require(each > 0 && each <= kMaxRows && rows % each == 0,
                 "block_table must share out the ", rows, " rows evenly, got ", each,
                 " for each sequence");
  check_count(checks, "block_table's width", table.width, kMaxDimension);
  checks.require(table.stride >= 0, "block_table must not have a negative stride, got ",
                 table.stride);
  checks.memory("block_table", table.pages, rows * table.width, sizeof(std::int32_t));
  inputs.add("block_table", grid_extent(table.pages, sizeof(std::int32_t),
                                        {{rows / each, table.stride}, {table.width, 1}}));
}

LogitsProblem make_problem(const Checks& checks, const Paged& paged, Inputs& inputs) {
  const int64_t rows = paged.q.weights.rows;
  const CacheView& cache = paged.cache;
  check_queries(checks, paged.q, inputs);
  inputs.add("cache", check_cache(checks, cache));
  inputs.add_numbers("lengths", paged.lengths, rows);
  check_table(checks, paged.table, rows, inputs);
  check_count(checks, "max_len", paged.max_len, kMaxDimension);
  return {paged.q,
          paged_keys(cache, paged.table),
          {nullptr, paged.lengths,
           static_cast<int>(smaller(paged.max_len, paged.table.width * cache.page_keys))},
          paged.precision};
}

LogitsProblem make_problem(const Checks& checks, const Unpaged& unpaged, Inputs& inputs) {
  const KeysView& keys = unpaged.keys;
  check_queries(checks, unpaged.q, inputs);
  const KeyExtents extents = check_keys(checks, "keys", keys);
  inputs.add("keys", extents.codes);
  inputs.add("keys", extents.scales);
  inputs.add_numbers("starts", unpaged.starts, unpaged.q.weights.rows);
  inputs.add_numbers("ends", unpaged.ends, unpaged.q.weights.rows);
  return {unpaged.q,
          {keys.format,
           keys.codes,
           keys.scales,
           kPageKeys * keys.code_stride,
           kPageKeys * keys.scale_stride,
           keys.code_stride,
           keys.scale_stride,
           static_cast<int>(ceil_div(keys.count, kPageKeys)),
           {}},
          {unpaged.starts, unpaged.ends, static_cast<int>(keys.count)},
          unpaged.precision};
}

void run_logits(const Context& context, const Options& options, const LogitsProblem& problem) {
  if (problem.rows() > 0 && problem.columns > 0) dispatch(context, problem, options);
}

void write_logits(const Checks& checks, const Context& context, LogitsProblem problem,
                  const LogitsOut& out, int64_t columns, Inputs& inputs) {
  checks.view("out", out.logits);
  checks.has_shape("out", out.logits, problem.rows(), columns);
  checks.require(out.logits.dtype == DType::kFloat32, "out must be float32");
  inputs.add_output("out", extent(read_only(out.logits)));
  problem.out = static_cast<float*>(out.logits.data);
  problem.out_stride = out.logits.row_stride;
  problem.columns = static_cast<int>(columns);
  problem.fill = out.fill;
  run_logits(context, get_options(), problem);
}

void check_selection(const Checks& checks, const Selection& out, int64_t rows, Inputs& inputs) {
  check_count(checks, "k", out.k, kMaxSelected);
  check_output_rows(checks, "out", out.positions, {rows, out.k}, out.position_stride, inputs);
  if (out.slots != nullptr)
    check_output_rows(checks, "slots_out", out.slots, {rows, out.k}, out.slot_stride, inputs);
}

// `first` is that of a sequence, or the rows lie within one.
LogitsProblem row_range(LogitsProblem problem, int64_t first, int64_t count) {
  Queries& q = problem.q;
  const KeyPlace head = head_of(q, first, 0);
  q.codes = head.codes;
  q.scales = head.scales;
  q.weights = matrix_at(q.weights, {q.weights.row_stride}, first);
  q.weights.rows = count;
  problem.ranges = problem.ranges.from(first);
  problem.keys.table.pages = problem.keys.pages_of(static_cast<int>(first));
  return problem;
}

void run_select(const Checks& checks, const Context& context, const LogitsProblem& whole,
                const Selection& out, int64_t workspace_bytes, Inputs& inputs) {
  const int64_t rows = whole.rows();
  check_selection(checks, out, rows, inputs);
  const int64_t row_bytes = larger(whole.ranges.limit, 1) * int64_t{sizeof(float)};
  checks.require(workspace_bytes >= row_bytes, "workspace_bytes must be at least ", row_bytes,
                 ", for one row of logits, got ", workspace_bytes);
  const Options options = get_options();
  if (rows == 0 || out.k == 0) return;
  const int64_t sequence = whole.keys.table.rows_per_sequence;
  int64_t chunk = smaller(rows, workspace_bytes / row_bytes);
  if (chunk > sequence) chunk -= chunk % sequence;
  const auto run_chunks = [&](void* workspace) {
    for (int64_t first = 0, count = 0; first < rows; first += count) {
      count = smaller(chunk, chunk < sequence ? sequence - first % sequence : rows - first);
      LogitsProblem part = row_range(whole, first, count);
      part.out = static_cast<float*>(workspace);
      part.out_stride = part.columns = whole.ranges.limit;
      run_logits(context, options, part);
      Selection chosen = out;
      chosen.positions += first * out.position_stride;
      if (out.slots != nullptr) chosen.slots += first * out.slot_stride;
      dispatch(context,
               TopKProblem{part.out, part.out_stride, part.rows(), part.ranges, chosen,
                           part.keys.table, part.keys.paging, part.keys.pages},
               options);
    }
  };
  dispatch(context, ScratchProblem{chunk * row_bytes, run_chunks}, options);
}

}  // namespace

void paged_logits(const Context& context, const Paged& arguments, const LogitsOut& out) {
  const Checks checks("paged_logits", context);
  Inputs inputs(checks);
  write_logits(checks, context, make_problem(checks, arguments, inputs), out, arguments.max_len,
               inputs);
}

void logits(const Context& context, const Unpaged& arguments, const LogitsOut& out,
            bool from_starts) {
  const Checks checks("logits", context);
  Inputs inputs(checks);
  LogitsProblem problem = make_problem(checks, arguments, inputs);
  const int64_t columns = from_starts ? out.logits.columns : arguments.keys.count;
  problem.from_starts = from_starts;
  problem.ranges.longest = static_cast<int>(columns);
  write_logits(checks, context, problem, out, columns, inputs);
}

void top_k(const Context& context, const TopKArguments& arguments, const Selection& out) {
  const Checks checks("top_k", context);
  const MatrixView& logits = arguments.logits;
  checks.view("logits", logits);
  checks.require(logits.dtype == DType::kFloat32, "logits must be float32");
  check_count(checks, "the number of rows", logits.rows, kMaxRows);
  Inputs inputs(checks);
  inputs.add("logits", extent(logits));
  inputs.add_numbers("ends", arguments.ends, logits.rows);
  if (arguments.starts != nullptr) inputs.add_numbers("starts", arguments.starts, logits.rows);
  if (out.slots != nullptr) check_table(checks, arguments.table, logits.rows, inputs);
  check_page_keys(checks, arguments.page_keys);
  check_selection(checks, out, logits.rows, inputs);
  if (logits.rows == 0 || out.k == 0) return;
  dispatch(context,
           TopKProblem{static_cast<const float*>(logits.data),
                       logits.row_stride,
                       static_cast<int>(logits.rows),
                       {arguments.starts, arguments.ends, static_cast<int>(logits.columns)},
                       out,
                       arguments.table,
                       Paging(arguments.page_keys),
                       most_pages(arguments.page_keys)});
}

void paged_select(const Context& context, const Paged& arguments, const Selection& out,
                  int64_t workspace_bytes) {
  const Checks checks("paged_select", context);
  Inputs inputs(checks);
  run_select(checks, context, make_problem(checks, arguments, inputs), out, workspace_bytes,
             inputs);
}

void select(const Context& context, const Unpaged& arguments, const Selection& out,
            int64_t workspace_bytes) {
  const Checks checks("select", context);
  checks.require(out.slots == nullptr, "unpaged keys have no slots");
  Inputs inputs(checks);
  run_select(checks, context, make_problem(checks, arguments, inputs), out, workspace_bytes,
             inputs);
}

}  // namespace blockscale::indexer
