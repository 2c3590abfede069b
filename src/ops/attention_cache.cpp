#include "core/attention/cache.h"
#include "ops/attention_cache_checks.h"
#include "ops/dispatch.h"

namespace blockscale::attention {
namespace {

Extent extent_of(const CacheView& cache) {
  return grid_extent(cache.bytes, 1,
                     {{cache.pages, cache.page_stride}, {cache.page_size * kEntryBytes, 1}});
}

}  // namespace

void write_cache(const Context& context, const MutableCacheView& cache, const MatrixView& entries,
                 const IdView& slots) {
  const Checks checks("attention.write_cache", context);
  check_cache(checks, "cache", read_only(cache));
  checks.view("entries", entries);
  checks.has_shape("entries", entries, entries.rows, kEntrySize);
  checks.view("slots", slots, {entries.rows, 1});
  const Extent written = extent_of(read_only(cache));
  checks.require(!written.overlaps(extent(entries)), "cache must not overlap entries");
  checks.require(!written.overlaps(extent(slots, {entries.rows, 1})),
                 "cache must not overlap slots");
  if (entries.rows > 0) dispatch(context, WriteCacheProblem{cache, entries, slots});
}

void gather_cache(const Context& context, const CacheView& cache, const IdView& slots,
                  const MutableMatrixView& out) {
  const Checks checks("attention.gather_cache", context);
  check_cache(checks, "cache", cache);
  checks.view("out", out);
  checks.has_shape("out", out, out.rows, kEntrySize);
  checks.require(out.dtype == DType::kBFloat16, "out must be bfloat16");
  checks.view("slots", slots, {out.rows, 1});
  const Extent written = extent(read_only(out));
  checks.require(!written.overlaps(extent_of(cache)), "out must not overlap cache");
  checks.require(!written.overlaps(extent(slots, {out.rows, 1})), "out must not overlap slots");
  if (out.rows > 0) dispatch(context, GatherCacheProblem{cache, slots, out});
}

}  // namespace blockscale::attention
