#include "cuda/attention/sm90/sparse.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "cuda/attention/sm90/params.h"
#include "plan/attention_plan.h"

namespace blockscale::gpu::sm90 {
namespace {

constexpr int kMostDecodeTokens = 1024;  // more are prompts, whose tokens share their entries

Feed feed_of(const attention::Source& source) {
  constexpr int kAll = std::numeric_limits<int>::max();
  Feed feed{};
  feed.window = kAll;
  feed.is_plain = is_plain(source);
  feed.is_derived = is_derived(source);
  if (feed.is_plain) {
    feed.bytes = static_cast<const uint8_t*>(source.plain.data);
    feed.page_stride = source.plain.row_stride * element_bytes(source.plain.dtype);
  } else {
    feed.bytes = source.cache.bytes;
    feed.page_stride = source.cache.page_stride;
    feed.page_shift = attention::page_shift(source.cache.page_size);
  }
  feed.pages = static_cast<uint32_t>(slot_count(source) >> feed.page_shift);
  if (feed.is_derived) {
    feed.words = reinterpret_cast<const uint32_t*>(source.table.pages);
    feed.row_words = source.table.stride;
    feed.word_step = 1;
    feed.rows = static_cast<uint32_t>(smaller<int64_t>(source.table.requests, kAll));
    feed.entry_shift = feed.page_shift;
    feed.limit = static_cast<int>(smaller<int64_t>(source.table.width << feed.page_shift, kAll));
    feed.ratio = plan::Divisor(source.ratio);
    if (source.window > 0) feed.window = source.window;
  } else {
    feed.words = static_cast<const uint32_t*>(source.slots.data);
    feed.word_step = id_bytes(source.slots.type) / sizeof(uint32_t);
    feed.row_words = source.slots.row_stride * feed.word_step;
    feed.rows = kAll;
    feed.limit = static_cast<int>(source.width);
  }
  return feed;
}

FactSource source_of(const int32_t* values) {
  return {reinterpret_cast<const uint32_t*>(values), values != nullptr ? 1 : 0};
}

FactSource source_of(const IdView& ids, bool is_top) {
  if (ids.data == nullptr) return {};
  const int64_t words = id_bytes(ids.type) / static_cast<int64_t>(sizeof(uint32_t));
  return {static_cast<const uint32_t*>(ids.data) + (is_top ? words - 1 : 0),
          ids.row_stride * words};
}

bool is_aligned(const Feed& feed) {
  return blockscale::is_aligned(feed.bytes, 16) && (feed.pages <= 1 || feed.page_stride % 16 == 0);
}

}  // namespace

bool takes(const attention::SparseProblem& problem) {
  return std::fabs(problem.scale) <= 0x1p100F && is_aligned(feed_of(problem.source)) &&
         is_aligned(feed_of(problem.extra));
}

void attend(const Stream& stream, const Options& options, const attention::SparseProblem& problem) {
  const int sms = usable_sms(stream, options);
  const plan::AttentionShape shape = {problem.token_count, problem.heads,
                                      longest_list(problem.source) + longest_list(problem.extra),
                                      is_plain(problem.source) || is_plain(problem.extra)};
  const plan::AttentionPlan plan = plan::plan_attention(shape, sms, options.batch_invariant);
  AttentionParams params = {
      problem,
      {feed_of(problem.source), feed_of(problem.extra)},
      {source_of(problem.source.lengths), source_of(problem.extra.lengths),
       source_of(problem.tokens.positions, false), source_of(problem.tokens.positions, true),
       source_of(problem.tokens.window_slots, true), source_of(problem.tokens.requests)},
      problem.token_count <= kMostDecodeTokens && !shape.has_plain,
      static_cast<int>(smaller(problem.rope.rows - 1, kMaxDimension)),
      problem.scale * std::numbers::log2e_v<float>,
      plan.splits};
  const Kernel kernel = plan.kernel.heads == plan::kAttention64.heads
                            ? wide_attention_kernel()
                            : narrow_attention_kernel(plan.kernel.heads);
  const int groups = ceil_div(problem.heads, plan.kernel.heads);
  int64_t blocks = problem.token_count * plan.splits;
  if (plan.splits == 1)
    blocks = smaller<int64_t>(blocks, larger(sms * plan.kernel.blocks_per_sm / groups, 1));
  void* arguments[] = {&params};
  launch_untyped(stream, kernel.function,
                 {dim3(blocks, groups), kernel.threads, kernel.shared_bytes, plan.splits},
                 arguments);
}

}  // namespace blockscale::gpu::sm90
