#include "ops/dispatch.h"
#include "ops/indexer_checks.h"

namespace blockscale::indexer {

void write_cache(const Context& context, const MutableCacheView& cache, const MatrixView& keys,
                 const IdView& slots, const Fp8Rule& rule) {
  const Checks checks("write_cache", context);
  checks.view("keys", keys);
  checks.has_shape("keys", keys, keys.rows, kKeySize);
  checks.view("slots", slots, {keys.rows, 1});
  checks.require(is_finite(rule.amax_floor) && rule.amax_floor >= 0,
                 "amax_floor must be finite and not negative, got ", rule.amax_floor);
  Inputs inputs(checks);
  inputs.add("keys", extent(keys));
  inputs.add("slots", extent(slots, {keys.rows, 1}));
  inputs.add_output("cache", check_cache(checks, read_only(cache)));
  if (keys.rows > 0) dispatch(context, WriteCacheProblem{cache, keys, slots, rule});
}

void gather_cache(const Context& context, const CacheView& cache, const IdView& slots,
                  const MutableKeysView& out) {
  const Checks checks("gather_cache", context);
  const KeyExtents written = check_keys(checks, "out", read_only(out));
  checks.require(out.format == cache.format, "out must have the cache's format");
  checks.require(
      out.count <= 1 || (out.code_stride >= code_bytes(out.format) && out.scale_stride > 0),
      "out must not have overlapping keys, got strides of ", out.code_stride, " and ",
      out.scale_stride);
  checks.view("slots", slots, {out.count, 1});
  Inputs inputs(checks);
  inputs.add("cache", check_cache(checks, cache));
  inputs.add("slots", extent(slots, {out.count, 1}));
  Inputs(inputs).add_output("out", written.codes);
  inputs.add_output("out", written.scales);
  if (out.count > 0) dispatch(context, GatherCacheProblem{cache, slots, out});
}

}  // namespace blockscale::indexer
