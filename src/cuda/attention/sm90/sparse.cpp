#include "cuda/attention/sm90/sparse.h"

#include <cmath>
#include <numbers>

#include "cuda/attention/sm90/params.h"
#include "plan/attention_plan.h"

namespace blockscale::gpu::sm90 {
namespace {

Feed feed_of(const attention::Source& source) {
  Feed feed{};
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
    feed.entry_shift = feed.page_shift;
  } else {
    feed.words = static_cast<const uint32_t*>(source.slots.data);
    feed.word_step = id_bytes(source.slots.type) / sizeof(uint32_t);
    feed.row_words = source.slots.row_stride * feed.word_step;
  }
  return feed;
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
  AttentionParams params = {problem,
                            {feed_of(problem.source), feed_of(problem.extra)},
                            problem.scale * std::numbers::log2e_v<float>,
                            plan.splits};
  const bool is_wide = plan.kernel.heads == plan::kAttention64.heads;
  const Kernel kernel =
      is_wide ? wide_attention_kernel() : narrow_attention_kernel(plan.kernel.heads);
  const int groups = ceil_div(problem.heads, plan.kernel.heads);
  int64_t blocks = problem.token_count * plan.splits;
  if (is_wide && plan.splits == 1) blocks = smaller<int64_t>(blocks, larger(sms / groups, 1));
  void* arguments[] = {&params};
  launch_untyped(stream, kernel.function,
                 {dim3(blocks, groups), kernel.threads, kernel.shared_bytes, plan.splits},
                 arguments);
}

}  // namespace blockscale::gpu::sm90
