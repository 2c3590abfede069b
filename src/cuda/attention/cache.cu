// Writes and gathers the attention's entries. A warp takes one entry, and a lane 16 of its values.
#include "core/attention/cache.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"

namespace blockscale::gpu {
namespace {

using namespace blockscale::attention;

constexpr int kEntryThreads = kEntrySize / kChunk;
constexpr int kScaleThreads = kCodesPerScale / kChunk;

// Sixteen bytes, at any alignment.
__device__ __forceinline__ void store_bytes(uint8_t* target, uint4 four) {
  if (is_aligned(target, 16)) {
    *reinterpret_cast<uint4*>(target) = four;
    return;
  }
  const uint32_t words[4] = {four.x, four.y, four.z, four.w};
  BS_UNROLL
  for (int i = 0; i < 16; ++i) target[i] = static_cast<uint8_t>(words[i / 4] >> i % 4 * 8);
}

__device__ __forceinline__ void load_bytes(const uint8_t* source, uint32_t* words) {
  if (is_aligned(source, 16)) {
    const uint4 four = *reinterpret_cast<const uint4*>(source);
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    return;
  }
  BS_UNROLL
  for (int i = 0; i < 16; ++i) words[i / 4] |= uint32_t{source[i]} << i % 4 * 8;
}

__global__ void __launch_bounds__(kFlatThreads)
    write_entries_kernel(const WriteCacheProblem problem, const Items chunks) {
  const auto& cache = problem.cache;
  begin_kernel();
  for_each_item(chunks, [&](int64_t row, int64_t chunk) {
    const int column = static_cast<int>(chunk) * kChunk;
    const RawChunk raw = fetch_chunk<false>(problem.entries, row, column);
    const int64_t slot = load_id(problem.slots, row, 0);
    if (!has_slot(cache, slot)) return;
    float values[kChunk];
    raw.convert(problem.entries.dtype, values);
    const InputScale scale = entry_scale(lanes_max<kScaleThreads>(chunk_amax(values)));
    if (chunk % kScaleThreads == 0)
      scales_of(cache, slot)[chunk / kScaleThreads] = column < kCodes ? e8m0_of(scale) : 0;
    uint8_t* bytes = values_of(cache, slot);
    if (column < kCodes)
      return store_bytes(bytes + column, encode_fp8(values, scale.value, scale.inverse));
    BS_UNROLL
    for (int i = 0; i < kChunk; i += 8) {
      const auto pair = [&](int j) { return bf16_pair(values[i + j], values[i + j + 1]); };
      store_bytes(bytes + 2 * (column + i) - kCodes, {pair(0), pair(2), pair(4), pair(6)});
    }
  });
}

// Leaves the lane's values in `pairs`, which holds zeros.
__device__ __forceinline__ void load_entry(const CacheView& cache, int64_t slot, int column,
                                           uint32_t (&pairs)[kChunk / 2]) {
  const uint8_t* bytes = values_of(cache, slot);
  if (column >= kCodes) {
    load_bytes(bytes + 2 * column - kCodes, pairs);
    load_bytes(bytes + 2 * column - kCodes + 16, pairs + 4);
    return;
  }
  const uint8_t scale_byte = scales_of(cache, slot)[column / kCodesPerScale];
  uint32_t codes[4] = {};
  load_bytes(bytes + column, codes);
  const float scale = e8m0_to_float(scale_byte);
  const auto value = [&](int i) {
    return e4m3_to_float(static_cast<uint8_t>(codes[i / 4] >> i % 4 * 8)) * scale;
  };
  BS_UNROLL
  for (int i = 0; i < kChunk; i += 2) pairs[i / 2] = bf16_pair(value(i), value(i + 1));
}

__global__ void __launch_bounds__(kFlatThreads)
    gather_entries_kernel(const GatherCacheProblem problem, const Items chunks) {
  begin_kernel();
  for_each_item(chunks, [&](int64_t row, int64_t chunk) {
    const int column = static_cast<int>(chunk) * kChunk;
    const int64_t slot = load_id(problem.slots, row, 0);
    uint32_t pairs[kChunk / 2] = {};
    if (has_slot(problem.cache, slot)) load_entry(problem.cache, slot, column, pairs);
    auto* out = reinterpret_cast<uint8_t*>(address<true>(problem.out, row, column));
    store_bytes(out, {pairs[0], pairs[1], pairs[2], pairs[3]});
    store_bytes(out + 16, {pairs[4], pairs[5], pairs[6], pairs[7]});
  });
}

}  // namespace

void run(const Target& target, const WriteCacheProblem& problem) {
  const Items chunks(problem.entries.rows, kEntryThreads);
  launch(Stream(target.context), write_entries_kernel, chunks.grid(), problem, chunks);
}

void run(const Target& target, const GatherCacheProblem& problem) {
  const Items chunks(problem.out.rows, kEntryThreads);
  launch(Stream(target.context), gather_entries_kernel, chunks.grid(), problem, chunks);
}

}  // namespace blockscale::gpu
