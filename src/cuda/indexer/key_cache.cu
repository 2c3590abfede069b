// Writes and gathers the indexer's keys. Eight neighbouring threads take one key.
#include "core/indexer/problems.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"

namespace blockscale::gpu {
namespace {

using namespace blockscale::indexer;

constexpr int kKeyThreads = kKeySize / kChunk;

__global__ void __launch_bounds__(kFlatThreads)
    write_cache_kernel(const MutableCacheView cache, const MatrixView keys, const IdView slots,
                       const Fp8Rule rule, const Items chunks) {
  begin_kernel();
  for_each_item(chunks, [&](int64_t row, int64_t chunk) {
    const RawChunk raw = fetch_chunk<false>(keys, row, chunk * kChunk);
    const KeyPlace place = place_of(cache, load_id(slots, row, 0));
    if (place.codes == nullptr) return;
    float values[kChunk];
    raw.convert(keys.dtype, values);
    if (cache.format == KeyFormat::kFp8) {
      const float scale = fp8_block_scale(rule, lanes_max<kKeyThreads>(chunk_amax(values)));
      if (chunk == 0) store_block_scale(fp8_key(place), 0, 0, scale);
      store_fp8(fp8_key(place), 0, chunk * kChunk, values, scale);
    } else {
      const uint32_t amax = lanes_max<2>(chunk_amax(values));
      store_fp4(mxfp4_key(place), 0, chunk * kChunk, chunk / 2, values, amax,
                mxfp4_block_scale(amax, true));
    }
  });
}

// Piece is the widest type that all codes are aligned to.
template <class Piece>
__global__ void __launch_bounds__(kFlatThreads)
    gather_cache_kernel(const CacheView cache, const IdView slots, const MutableKeysView out,
                        const Items pieces) {
  begin_kernel();
  for_each_item(pieces, [&](int64_t row, int64_t piece) {
    const KeyPlace place = place_of(cache, load_id(slots, row, 0));
    const bool exists = place.codes != nullptr;
    const uint32_t scales =
        exists && piece == 0 ? *reinterpret_cast<const uint32_t*>(place.scales) : 0;
    reinterpret_cast<Piece*>(out.codes + row * out.code_stride)[piece] =
        exists ? reinterpret_cast<const Piece*>(place.codes)[piece] : Piece{};
    if (piece == 0) *reinterpret_cast<uint32_t*>(out.scales + row * out.scale_stride) = scales;
  });
}

}  // namespace

void run(const Target& target, const WriteCacheProblem& problem) {
  const auto& [cache, keys, slots, rule] = problem;
  const Items chunks(keys.rows, kKeyThreads);
  launch(Stream(target.context), write_cache_kernel, chunks.grid(), cache, keys, slots, rule,
         chunks);
}

void run(const Target& target, const GatherCacheProblem& problem) {
  const auto& [cache, slots, out] = problem;
  const bool has_aligned_codes = is_aligned(cache.bytes, 16) && is_aligned(out.codes, 16) &&
                                 (cache.page_stride | out.code_stride) % 16 == 0;
  const Items pieces(out.count, code_bytes(out.format) / (has_aligned_codes ? 16 : 1));
  launch(Stream(target.context),
         has_aligned_codes ? gather_cache_kernel<uint4> : gather_cache_kernel<uint8_t>,
         pieces.grid(), cache, slots, out, pieces);
}

}  // namespace blockscale::gpu
