// A block takes 16 heads of one token, and walks its lists in tiles of 64 entries. A tile has three
// steps, each ended by a barrier:
//   1. Warp w decodes entries 8 w to 8 w + 7 into shared memory, and scores them for all heads.
//   2. It turns the scores of heads w and w + 8 into bfloat16 weights, and keeps their softmax.
//   3. It adds the weighted entries to columns 64 w to 64 w + 63 of all heads.
// Outside the products, a warp holds a head or an entry as one chunk of 16 values a lane.
// Loads overlap no arithmetic within a block, so their latency bounds it. With few tokens, several
// blocks therefore take the tiles in turn, and a second kernel joins their parts in a fixed order.
#include "core/attention/sparse_softmax.h"
#include "core/quantize/rmsnorm.h"
#include "cuda/attention/sm80/sparse.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"
#include "cuda/device/pairs.cuh"
#include "cuda/runtime/scratch.h"

namespace blockscale::gpu::sm80 {
namespace {

using namespace attention;

constexpr int kWarps = 8;
constexpr int kHeads = 16;
constexpr int kTile = 64;
constexpr int kWarpHeads = kHeads / kWarps;
constexpr int kWarpEntries = kTile / kWarps;
constexpr int kWarpColumns = kEntrySize / kWarps;
constexpr int kCodeLanes = kCodes / kChunk;
constexpr int kFp8Lanes = 128 / kChunk;
constexpr int kMostParts = 10;
constexpr int kSkew = 8;  // spreads rows over the banks
static_assert(32 * kChunk == kEntrySize);

struct alignas(16) SharedStorage {
  uint16_t q[kHeads][kEntrySize + kSkew];
  union {
    uint16_t entries[kTile][kEntrySize + kSkew];
    float sums[kHeads][kEntrySize + kSkew];  // after the last tile
  };
  uint16_t weights[kHeads][kTile + kSkew];
  float scores[kHeads][kTile + kSkew];
  float factors[kHeads];  // for the sums of earlier tiles
};
static_assert(sizeof(SharedStorage) <= 99 << 10);

using Sums = float[kWarpColumns / 8][4];

// One block's share of one head.
struct alignas(16) Part {
  float sums[kEntrySize];
  Softmax softmax;
};

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp() { return threadIdx.x / 32; }

__device__ __forceinline__ float warp_top(float top) {
  BS_UNROLL
  for (int distance = 16; distance > 0; distance /= 2)
    top = fmaxf(top, __shfl_xor_sync(~0U, top, distance));
  return top;
}

// As load_matrices(), but each matrix arrives transposed.
__device__ __forceinline__ void load_columns(uint32_t (&values)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(shared_address(row))
               : "memory");
}

// A lane's chunk of a row, as bfloat16.
struct Pairs {
  uint32_t words[kChunk / 2] = {};

  __device__ static Pairs of(const uint4& low, const uint4& high) {
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ static Pairs load(const uint16_t* row) {
    const auto* halves = reinterpret_cast<const uint4*>(row + lane() * kChunk);
    return of(halves[0], halves[1]);
  }

  __device__ static Pairs rounded(const float (&values)[kChunk]) {
    Pairs pairs;
    BS_UNROLL
    for (int i = 0; i < kChunk / 2; ++i)
      pairs.words[i] = bf16_pair(values[2 * i], values[2 * i + 1]);
    return pairs;
  }

  __device__ void widen(float (&values)[kChunk]) const {
    BS_UNROLL
    for (int i = 0; i < kChunk; ++i)
      values[i] = bf16_to_float(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
  }

  __device__ void store(uint16_t* row) const {
    auto* halves = reinterpret_cast<uint4*>(row + lane() * kChunk);
    halves[0] = {words[0], words[1], words[2], words[3]};
    halves[1] = {words[4], words[5], words[6], words[7]};
  }
};

__device__ __forceinline__ void turn(const SparseProblem& problem, float (&values)[kChunk],
                                     float direction) {
  if (lane() < kCodeLanes) return;
  const float* rope = rope_row(problem.rope, position_of(problem.tokens, blockIdx.x)) +
                      (lane() - kCodeLanes) * (kChunk / 2);
  BS_UNROLL
  for (int i = 0; i < kChunk / 2; ++i)
    rotate(values[2 * i], values[2 * i + 1], rope[i], direction * rope[kRotaryPairs + i]);
}

__device__ __forceinline__ Pairs load_query(const SparseProblem& problem, int head) {
  if (head >= problem.heads) return {};
  const Pairs given = Pairs::load(head_at(problem.q, blockIdx.x, head));
  if (!problem.prepare_q) return given;
  float values[kChunk];
  given.widen(values);
  float squares = 0;
  BS_UNROLL
  for (const float value : values) squares += value * value;
  const float inv_rms = inverse_rms(warp_sum(squares), kEntrySize, problem.norm_eps);
  BS_UNROLL
  for (float& value : values) value *= inv_rms;
  turn(problem, values, 1);
  return Pairs::rounded(values);
}

__device__ __forceinline__ uint4 load_sixteen(const uint8_t* bytes) {
  if (is_aligned(bytes, 16)) return *reinterpret_cast<const uint4*>(bytes);
  uint32_t words[4] = {};
  BS_UNROLL
  for (int i = 0; i < 16; ++i) words[i / 4] |= uint32_t{bytes[i]} << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

// A lane's part of an entry as memory has it. Zeros stand for an entry that does not exist.
struct Fetched {
  Pairs bytes;
  uint8_t scale = 0;

  __device__ static Fetched from(const Source& source, int slot) {
    if (slot < 0) return {};
    if (is_plain(source)) return {Pairs::load(plain_entry(source, slot))};
    const uint8_t* values = values_of(source.cache, slot);
    if (lane() < kCodeLanes) {
      return {Pairs::of(load_sixteen(values + lane() * kChunk), {}),
              scales_of(source.cache, slot)[lane() * kChunk / kCodesPerScale]};
    }
    const uint8_t* rotary = values + kCodes + (lane() - kCodeLanes) * 2 * kChunk;
    return {Pairs::of(load_sixteen(rotary), load_sixteen(rotary + 16))};
  }

  __device__ Pairs decoded(const Source& source) const {
    if (is_plain(source) || lane() >= kCodeLanes) return bytes;
    const __nv_bfloat162 factor = __float2bfloat162_rn(e8m0_to_float(scale));
    Pairs pairs;
    BS_UNROLL
    for (int i = 0; i < kChunk / 2; ++i) {
      const uint32_t codes = widen_e4m3_pair(bytes.words[i / 2], i % 2);
      const __nv_bfloat162 pair = __hmul2(reinterpret_cast<const __nv_bfloat162&>(codes), factor);
      pairs.words[i] = reinterpret_cast<const uint32_t&>(pair);
    }
    return pairs;
  }
};

// Lane l has the slot of the warp's entry l % 8.
__device__ __forceinline__ void decode_entries(const Source& source, int slot,
                                               SharedStorage& shared) {
  constexpr int kInFlight = 4;
  // Four lanes share a slot. Its scales lie apart, and all of it comes from memory.
  if (slot >= 0 && !is_plain(source)) {
    const uint8_t* values = values_of(source.cache, slot) + lane() / kWarpEntries * 128;
    prefetch_to_l2(values);
    prefetch_to_l2(lane() < kWarpEntries ? scales_of(source.cache, slot) : values + 191);
  }
#pragma unroll 1
  for (int first = 0; first < kWarpEntries; first += kInFlight) {
    Fetched fetched[kInFlight];
    BS_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      fetched[i] = Fetched::from(source, __shfl_sync(~0U, slot, first + i));
    BS_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      fetched[i].decoded(source).store(shared.entries[warp() * kWarpEntries + first + i]);
  }
  __syncwarp();
}

__device__ __forceinline__ void score_entries(int slot, float scale, SharedStorage& shared) {
  const int first = warp() * kWarpEntries;
  float dots[2][4] = {};
#pragma unroll 4
  for (int column = 0; column < kEntrySize; column += 32) {
    uint32_t entries[4];
    load_matrices(entries, &shared.entries[first + lane() % 8][column + lane() / 8 * 8]);
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t q[4];
      load_matrices(q, &shared.q[lane() % 16][column + 16 * half + lane() / 16 * 8]);
      mma_bf16(dots[half], q, entries[2 * half], entries[2 * half + 1]);
    }
  }
  const uint32_t existing = __ballot_sync(~0U, slot >= 0);
  BS_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int entry = lane() % 4 * 2 + i % 2;
    shared.scores[lane() / 4 + i / 2 * 8][first + entry] =
        (existing >> entry & 1) != 0 ? score_of(dots[0][i] + dots[1][i], scale) : kNoScore;
  }
}

__device__ __forceinline__ void weigh_entries(Softmax& softmax, int row, float scale,
                                              SharedStorage& shared) {
  const float scores[2] = {shared.scores[row][lane()], shared.scores[row][lane() + 32]};
  const float factor = softmax.raise_top(warp_top(fmaxf(scores[0], scores[1])), scale);
  if (lane() == 0) shared.factors[row] = factor;
  const float weights[2] = {softmax.weight(scores[0], scale), softmax.weight(scores[1], scale)};
  softmax.sum += warp_sum(weights[0] + weights[1]);
  shared.weights[row][lane()] = float_to_bf16(weights[0]);
  shared.weights[row][lane() + 32] = float_to_bf16(weights[1]);
}

__device__ __forceinline__ void add_entries(Sums& sums, const SharedStorage& shared) {
  const float factors[2] = {shared.factors[lane() / 4], shared.factors[lane() / 4 + 8]};
  BS_UNROLL
  for (int i = 0; i < kWarpColumns / 2; ++i) sums[i / 4][i % 4] *= factors[i % 4 / 2];
  const int first_column = warp() * kWarpColumns + lane() / 16 * 8;
  BS_UNROLL
  for (int first = 0; first < kTile; first += 16) {
    uint32_t weights[4];
    load_matrices(weights, &shared.weights[lane() % 16][first + lane() / 16 * 8]);
    BS_UNROLL
    for (int step = 0; step < kWarpColumns / 16; ++step) {
      uint32_t entries[4];
      load_columns(entries, &shared.entries[first + lane() % 16][first_column + 16 * step]);
      mma_bf16(sums[2 * step], weights, entries[0], entries[1]);
      mma_bf16(sums[2 * step + 1], weights, entries[2], entries[3]);
    }
  }
}

__device__ __forceinline__ void finish(const SparseProblem& problem, int head,
                                       const Softmax& softmax, float (&values)[kChunk]) {
  const SparseOut& result = problem.result;
  if (lane() == 0) softmax.store_statistics(problem, blockIdx.x, head);
  const float normalizer = softmax.normalizer(problem, head);
  BS_UNROLL
  for (float& value : values) value *= normalizer;
  if (problem.unrotate && !softmax.is_empty()) turn(problem, values, -1);
  const Pairs rounded = Pairs::rounded(values);
  if (result.out.data != nullptr) rounded.store(head_at(result.out, blockIdx.x, head));
  if (result.fp8.codes == nullptr) return;
  rounded.widen(values);
  const float scale = input_scale(lanes_max<kFp8Lanes>(chunk_amax(values))).value;
  const int column = head * kEntrySize + lane() * kChunk;
  store_fp8(result.fp8, blockIdx.x, column, values, scale);
  if (lane() % kFp8Lanes == 0) store_block_scale(result.fp8, blockIdx.x, column, scale);
}

__device__ __forceinline__ int64_t first_part(const SparseProblem& problem, int head, int count) {
  return (int64_t{blockIdx.x} * problem.heads + head) * count;
}

__global__ void __launch_bounds__(kWarps * 32, 2)
    sparse_attention_kernel(const __grid_constant__ SparseProblem problem, Part* parts) {
  extern __shared__ uint4 sparse_attention_memory[];
  auto& shared = *reinterpret_cast<SharedStorage*>(sparse_attention_memory);
  const int first_head = blockIdx.y * kHeads;
  begin_kernel();
  for (int row = warp(); row < kHeads; row += kWarps)
    load_query(problem, first_head + row).store(shared.q[row]);
  __syncthreads();

  Softmax softmax[kWarpHeads];
  Sums sums = {};
  const int stride = gridDim.z * kTile;
  int first = blockIdx.z * kTile;
#pragma unroll 1
  for (int number = 0; number < 2; ++number) {
    const Source& source = number == 0 ? problem.source : problem.extra;
    const List list = list_of(source, problem.tokens, blockIdx.x);
    for (; first < list.length; first += stride) {
      const int index = first + warp() * kWarpEntries + lane() % kWarpEntries;
      const int slot = index < list.length ? slot_at(source, list, blockIdx.x, index) : -1;
      decode_entries(source, slot, shared);
      score_entries(slot, problem.scale, shared);
      __syncthreads();
      BS_UNROLL
      for (int i = 0; i < kWarpHeads; ++i)
        weigh_entries(softmax[i], warp() + i * kWarps, problem.scale, shared);
      __syncthreads();
      add_entries(sums, shared);
      __syncthreads();
    }
    first -= round_up(larger(list.length, 0), kTile);
  }

  BS_UNROLL
  for (int i = 0; i < kWarpColumns / 2; ++i) {
    const int column = warp() * kWarpColumns + i / 4 * 8 + lane() % 4 * 2 + i % 2;
    shared.sums[lane() / 4 + i % 4 / 2 * 8][column] = sums[i / 4][i % 4];
  }
  __syncthreads();
  BS_UNROLL
  for (int i = 0; i < kWarpHeads; ++i) {
    const int row = warp() + i * kWarps;
    const int head = first_head + row;
    if (head >= problem.heads) break;
    if (parts == nullptr) {
      float values[kChunk];
      BS_UNROLL
      for (int c = 0; c < kChunk; ++c) values[c] = shared.sums[row][lane() * kChunk + c];
      finish(problem, head, softmax[i], values);
      continue;
    }
    Part& part = parts[first_part(problem, head, gridDim.z) + blockIdx.z];
    BS_UNROLL
    for (int c = lane(); c < kEntrySize / 4; c += 32)
      reinterpret_cast<float4*>(part.sums)[c] = reinterpret_cast<float4*>(shared.sums[row])[c];
    if (lane() == 0) part.softmax = softmax[i];
  }
}

// A warp takes one head of one token. Lane l weighs part l.
__global__ void __launch_bounds__(32)
    join_parts_kernel(const __grid_constant__ SparseProblem problem, const Part* all, int count) {
  const int head = blockIdx.y;
  const Part* parts = all + first_part(problem, head, count);
  if (problem.sink != nullptr) prefetch_to_l2(problem.sink + head);
  begin_kernel();
  const Softmax mine = lane() < count ? parts[lane()].softmax : Softmax{};
  Softmax whole{.top = warp_top(mine.top)};
  const float my_weight = whole.weight(mine.top, problem.scale);
  whole.sum = warp_sum(mine.sum * my_weight);
  float values[kChunk] = {};
  BS_UNROLL
  for (int number = 0; number < kMostParts; ++number) {
    const float weight = __shfl_sync(~0U, my_weight, number);
    BS_UNROLL
    for (int c = 0; c < kChunk; c += 4) {
      const uint4 four = load_or_zero(number < count, parts[number].sums + lane() * kChunk + c);
      const uint32_t sums[4] = {four.x, four.y, four.z, four.w};
      BS_UNROLL
      for (int i = 0; i < 4; ++i) values[c + i] = fmaf(bits_float(sums[i]), weight, values[c + i]);
    }
  }
  finish(problem, head, whole, values);
}

}  // namespace

void attend(const Target& target, const Stream& stream, const attention::SparseProblem& problem) {
  const int head_blocks = ceil_div(problem.heads, kHeads);
  const int64_t room =
      usable_sms(stream, target.options) / (int64_t{problem.token_count} * head_blocks);
  const int count = target.options.batch_invariant || room < 2
                        ? 1
                        : static_cast<int>(smaller<int64_t>(room, kMostParts));
  const Scratch scratch(
      target.context, stream,
      count == 1 ? 0 : sizeof(Part) * problem.token_count * problem.heads * count);
  launch(stream, sparse_attention_kernel,
         {dim3(problem.token_count, head_blocks, count), kWarps * 32, sizeof(SharedStorage)},
         problem, scratch.as<Part>());
  if (count == 1) return;
  launch(stream, join_parts_kernel, {dim3(problem.token_count, problem.heads), 32}, problem,
         scratch.as<Part>(), count);
}

}  // namespace blockscale::gpu::sm80
