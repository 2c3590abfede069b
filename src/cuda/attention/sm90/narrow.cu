// Attention for 8 or 16 heads a block, straight from the cache's bytes.
//
// Each of four warps owns a quarter of the columns: two strips of 64, each with one scale. It
// copies those bytes of a tile of 32 entries into a ring of its own, and decodes them in registers,
// once for each product. Scales multiply the scores and the weights, never the codes. The warps
// meet once a tile, to add up their shares of the scores, and then all work out the same softmax.
//
// Blocks are small, so that three or four on an SM hide each other's waits. The L2 bounds a large
// call, and a chain of dependent loads a small one.
#include "cuda/attention/sm90/narrow_query.cuh"
#include "plan/attention_plan.h"

namespace blockscale::gpu::sm90 {
namespace {

constexpr int kEntries = plan::kAttention8.tile_entries;
constexpr int kEntryOctets = kEntries / kOctet;
constexpr int kStages = 2;
constexpr int kRowBytes = attention::kValueBytes + 16;  // spreads ldmatrix's rows over the banks
static_assert(kEntries == kWarpThreads && kEntries == plan::kAttention16.tile_entries);

struct WarpMemory {
  ListViews lists;
  const uint8_t* addresses[kEntries];
  uint32_t scale_words[kStages][kEntries];
  uint16_t scales[kWarpStrips][4][kEntryOctets][2];  // bfloat16, by the lanes that need them
  uint32_t exist[kStages];                           // a bit for each entry
};

template <int kOctets>
struct NarrowMemory {
  union {
    alignas(16) uint8_t rows[kStages][kEntries][kRowBytes];
    Part<kOctets * kOctet> part;
  };
  // A warp that is ahead writes the next tile's, while the others still read.
  float4 shares[2][kQuarters][kOctets][2][kWarpThreads];
  alignas(16) float squares[kOctets * kOctet][kQuarters];
  WarpMemory warps[kQuarters];
};

// For a lane, of each octet of entries: numbers 2 (lane % 4) and the next.
using EntryPairs = uint32_t[kEntryOctets];
using EntryValues = float[2 * kEntryOctets];

template <int kOctets>
class Warp {
 public:
  __device__ Warp(NarrowMemory<kOctets>& memory, int quarter)
      : memory_(memory), own_(memory.warps[quarter]), quarter_(quarter) {}

  // Starts a tile's copies, with zeros for entries that do not exist.
  __device__ void copy(int stage, const Place& place) {
    const uint32_t exist = __ballot_sync(~0U, place.values != nullptr);
    own_.addresses[lane_] = place.values;
    if (lane_ == 0) own_.exist[stage] = exist;
    __syncwarp();
    gather_word_or_zero(&own_.scale_words[stage][lane_], place.scales + quarter_ / 2 * 4,
                        place.values != nullptr);
    const int first_row = lane_ / 8 * 8;
    const int byte = quarter_ * kQuarterColumns + lane_ % 8 * 16;
    const bool has_more = byte + kQuarterColumns >= attention::kEntrySize && lane_ % 8 < 4;
    const uint8_t* sources[8];
    BS_UNROLL
    for (int i = 0; i < 8; ++i) sources[i] = own_.addresses[first_row + i] + byte;
    const auto copy_rows = [&](int offset) {
      BS_UNROLL
      for (int i = 0; i < 8; ++i) {
        gather_or_zero(&memory_.rows[stage][first_row + i][byte + offset], sources[i] + offset,
                       (exist >> first_row >> i & 1) != 0);
      }
    };
    copy_rows(0);
    if (has_more) copy_rows(kQuarterColumns);
    __syncwarp();
  }

  // The whole block calls this, once the warp's own copies have landed.
  __device__ void attend(const NarrowQuery<kOctets>& query, int stage) {
    const bool has_large_scale = convert_scales(stage);
    share_scores(query, stage);
    const uint32_t exist = own_.exist[stage];
    __syncthreads();
    EntryPairs weights[kOctets];
    BS_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) weigh(stage, octet, exist, weights[octet]);
    BS_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      if (is_rotary(quarter_, strip)) {
        add_rotary_strip(stage, weights);
      } else if (has_large_scale) {
        add_strip<true>(stage, strip, weights);
      } else {
        add_strip<false>(stage, strip, weights);
      }
    }
    __syncwarp();
  }

  __device__ void write_part() {
    BS_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) {
      const Totals totals = {softmax_[octet].maximum, sum_over<4>(softmax_[octet].sum)};
      if (quarter_ == 0 && lane_ % 4 == 0) memory_.part.totals[octet * kOctet + lane_ / 4] = totals;
      BS_UNROLL
      for (int i = 0; i < kWarpStrips * kStripSteps * 2; ++i) {
        const int strip = i / 2 / kStripSteps;
        const int step = i / 2 % kStripSteps;
        const float(&four)[4] = sums_[strip][step][octet];
        float* sixteen = &memory_.part.sums[octet * kOctet + lane_ % 4 * 2 + i % 2]
                                           [quarter_ * kQuarterColumns + i / 2 * 16];
        if (is_rotary(quarter_, strip)) {
          sixteen[lane_ / 4] = four[i % 2];
          sixteen[lane_ / 4 + 8] = four[i % 2 + 2];
        } else {
          reinterpret_cast<float2*>(sixteen)[lane_ / 4] = {four[i % 2], four[i % 2 + 2]};
        }
      }
    }
  }

 private:
  __device__ const uint8_t* bytes(int stage, int row, int strip) const {
    return &memory_.rows[stage][row][quarter_ * kQuarterColumns + strip * kStripColumns];
  }

  // Returns whether any is too large to make up for small_pair().
  __device__ bool convert_scales(int stage) {
    const uint32_t two = own_.scale_words[stage][lane_] >> quarter_ % 2 * 16;
    bool is_large = false;
    BS_UNROLL
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      const uint32_t byte = is_rotary(quarter_, strip) ? 127 : two >> 8 * strip & 0xFF;
      is_large |= byte > kLargestUsualScale;
      own_.scales[strip][lane_ % 8 / 2][lane_ / 8][lane_ % 2] =
          byte == kE8m0Nan ? kBf16Nan : larger(byte << 7, 1U << 6);
    }
    __syncwarp();
    return __any_sync(~0U, is_large) != 0;
  }

  __device__ void read_scales(int strip, EntryPairs& scales) const {
    const uint4 four = *reinterpret_cast<const uint4*>(own_.scales[strip][lane_ % 4]);
    scales[0] = four.x;
    scales[1] = four.y;
    scales[2] = four.z;
    scales[3] = four.w;
  }

  // For 16 entries.
  __device__ void multiply_strip(const NarrowQuery<kOctets>& query, const uint8_t* start, int strip,
                                 float (&products)[2][4]) const {
    uint32_t words[2][4];
    uint32_t a[4];
    const auto load = [&](int offset) {
      load_matrices(words[0], start + offset);
      load_matrices(words[1], start + offset + kOctet * kRowBytes);
    };
    if (is_rotary(quarter_, strip)) {
      BS_UNROLL
      for (int step = 0; step < kStripSteps; ++step) {
        if (step % 2 == 0) load(step * 32);
        query.operand(strip, step, a);
        BS_UNROLL
        for (int i = 0; i < 2; ++i)
          mma_bf16(products[i], a, words[i][step % 2 * 2], words[i][step % 2 * 2 + 1]);
      }
      return;
    }
    load(0);
    BS_UNROLL
    for (int step = 0; step < kStripSteps; ++step) {
      query.operand(strip, step, a);
      BS_UNROLL
      for (int i = 0; i < 2; ++i) {
        const uint2 b = e4m3_to_fp16(words[i][step]);
        mma_fp16(products[i], a, b.x, b.y);
      }
    }
  }

  __device__ void share_scores(const NarrowQuery<kOctets>& query, int stage) {
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      float products[kWarpStrips][2][4] = {};
      BS_UNROLL
      for (int strip = kWarpStrips - 1; strip >= 0; --strip) {
        const uint8_t* start = bytes(stage, 16 * half + lane_ % 8, strip) + lane_ / 8 * 16;
        multiply_strip(query, start, strip, products[strip]);
      }
      float shares[kOctets][4] = {};
      BS_UNROLL
      for (int strip = 0; strip < kWarpStrips; ++strip) {
        const uint2 pairs =
            *reinterpret_cast<const uint2*>(own_.scales[strip][lane_ % 4][2 * half]);
        BS_UNROLL
        for (int i = 0; i < 4 * kOctets; ++i) {
          const int octet = i / 4;
          const int entry = i % 4;
          const float2 scales = unpack_pair(entry < 2 ? pairs.x : pairs.y);
          const float product =
              products[strip][entry / 2][2 * query.half_of(strip, octet) + entry % 2];
          shares[octet][entry] = fmaf(product * query.factor(strip, octet),
                                      entry % 2 == 0 ? scales.x : scales.y, shares[octet][entry]);
        }
      }
      BS_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        const float(&four)[4] = shares[octet];
        memory_.shares[stage][quarter_][octet][half][lane_] = {four[0], four[1], four[2], four[3]};
      }
    }
  }

  __device__ void weigh(int stage, int octet, uint32_t exist, EntryPairs& weights) {
    EntryValues scores;
    BS_UNROLL
    for (int i = 0; i < kQuarters * 2; ++i) {
      const float4 share = memory_.shares[stage][i / 2][octet][i % 2][lane_];
      const float four[4] = {share.x, share.y, share.z, share.w};
      BS_UNROLL
      for (int j = 0; j < 4; ++j) {
        float& score = scores[i % 2 * 4 + j];
        score = i < 2 ? four[j] : score + four[j];
      }
    }
    if (exist != ~0U) {
      BS_UNROLL
      for (int i = 0; i < 2 * kEntryOctets; ++i) {
        if ((exist >> lane_ % 4 * 2 >> (i / 2 * kOctet + i % 2) & 1) == 0) scores[i] = -INFINITY;
      }
    }
    const float decay = softmax_[octet].add(scores);
    BS_UNROLL
    for (int i = 0; i < kEntryOctets; ++i) weights[i] = bf16_pair(scores[2 * i], scores[2 * i + 1]);
    if (__all_sync(~0U, decay == 1)) return;
    const float decays[2] = {__shfl_sync(~0U, decay, lane_ % 4 * 8),
                             __shfl_sync(~0U, decay, lane_ % 4 * 8 + 4)};
    BS_UNROLL
    for (int i = 0; i < kWarpStrips * kStripSteps * 4; ++i)
      sums_[i / 4 / kStripSteps][i / 4 % kStripSteps][octet][i % 4] *= decays[i % 2];
  }

  // Here the columns are the rows of A: first the even ones of 16, then the odd ones.
  template <bool kHasLargeScale>
  __device__ void add_strip(int stage, int strip, const EntryPairs (&weights)[kOctets]) {
    constexpr uint32_t kMakeUp = power_pair(kSmallShift);
    EntryPairs scales;
    read_scales(strip, scales);
    EntryPairs b[kOctets];
    BS_UNROLL
    for (int i = 0; i < kEntryOctets; ++i) {
      const uint32_t scale = kHasLargeScale ? scales[i] : multiply_pairs(scales[i], kMakeUp);
      BS_UNROLL
      for (int octet = 0; octet < kOctets; ++octet)
        b[octet][i] = multiply_pairs(weights[octet][i], scale);
    }
    BS_UNROLL
    for (int step = 0; step < kStripSteps; ++step) {
      uint32_t words[kEntryOctets];
      load_matrix_columns(words, bytes(stage, lane_, strip) + 16 * step);
      BS_UNROLL
      for (int i = 0; i < kEntryOctets; i += 2) {
        uint32_t a[4] = {small_pair<0, 2>(words[i]), small_pair<1, 3>(words[i]),
                         small_pair<0, 2>(words[i + 1]), small_pair<1, 3>(words[i + 1])};
        if constexpr (kHasLargeScale) {
          BS_UNROLL
          for (uint32_t& pair : a) pair = multiply_pairs(pair, kMakeUp);
        }
        BS_UNROLL
        for (int octet = 0; octet < kOctets; ++octet)
          mma_bf16(sums_[strip][step][octet], a, b[octet][i], b[octet][i + 1]);
      }
    }
  }

  __device__ void add_rotary_strip(int stage, const EntryPairs (&weights)[kOctets]) {
    constexpr int kStrip = kWarpStrips - 1;
    const uint8_t* start = bytes(stage, lane_ / 16 * 8 + lane_ % 8, kStrip) + lane_ / 8 % 2 * 16;
    BS_UNROLL
    for (int i = 0; i < kEntryOctets; i += 2) {
      BS_UNROLL
      for (int step = 0; step < kStripSteps; ++step) {
        uint32_t a[4];
        load_matrix_columns(a, start + i * kOctet * kRowBytes + 32 * step);
        BS_UNROLL
        for (int octet = 0; octet < kOctets; ++octet)
          mma_bf16(sums_[kStrip][step][octet], a, weights[octet][i], weights[octet][i + 1]);
      }
    }
  }

  NarrowMemory<kOctets>& memory_;
  WarpMemory& own_;
  const int quarter_;
  const int lane_ = lane_index();
  RunningSoftmax softmax_[kOctets];
  // Two columns of a step, for heads 2 (lane % 4) and the next.
  float sums_[kWarpStrips][kStripSteps][kOctets][4] = {};
};

template <int kHeads>
__device__ __forceinline__ void join(const AttentionParams& params, const Unit& unit,
                                     const Part<kHeads>& part, const Sinks<kHeads>& sinks,
                                     const Rotation& rotation, int warp) {
  const int warps = params.splits * kQuarters;
  if (params.splits == 1) {
    __syncthreads();
    join_parts<1>(params, unit, part, sinks, rotation, warp, warps);
    return;
  }
  wait_for_parts();
  if (params.splits == 2) {
    join_parts<2>(params, unit, part, sinks, rotation, warp, warps);
  } else if (params.splits <= 4) {
    join_parts<4>(params, unit, part, sinks, rotation, warp, warps);
  } else if (params.splits <= 8) {
    join_parts<8>(params, unit, part, sinks, rotation, warp, warps);
  } else {
    join_parts<plan::kAttention8.most_splits>(params, unit, part, sinks, rotation, warp, warps);
  }
  wait_for_readers();
}

template <int kOctets>
constexpr int kBlocksPerSm = (kOctets == 1 ? plan::kAttention8 : plan::kAttention16).blocks_per_sm;

template <int kOctets>
__global__ void __launch_bounds__(kQuarters* kWarpThreads, kBlocksPerSm<kOctets>)
    narrow_attention(const __grid_constant__ AttentionParams params) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<NarrowMemory<kOctets>*>(shared);
  const int quarter = uniform(threadIdx.x / kWarpThreads);
  const int splits = params.splits;
  const int rank = split_rank();
  const Unit unit(params, first_token(), kOctets * kOctet);
  if (quarter == 0) prefetch_lists(params, unit.token);
  if (quarter == 1 && rank == 0) prefetch_query(params.problem, unit, lane_index());
  wait_for_prior_kernel();
  allow_next_kernel();

  const PendingId position(params.problem.tokens.positions, unit.token);
  Tiles<kEntries> tiles(memory.warps[quarter].lists);
  tiles.start(params, unit.token);
  const auto ask = [&](int tile) { return tiles.ask(params, tile, lane_index()); };
  Warp<kOctets> warp(memory, quarter);
  const auto copy = [&](int tile, int stage, const Ticket& ticket) {
    if (tile < tiles.count())
      warp.copy(stage, place_of(params.feeds[tiles.source_of(tile)], ticket));
    commit_copies();
  };
  const Ticket tickets[kStages] = {ask(rank), ask(rank + splits)};
  copy(rank, 0, tickets[0]);
  copy(rank + splits, 1, tickets[1]);
  const Rotation rotation(params.problem, position);
  NarrowQuery<kOctets> query(params, unit, quarter);
  Ticket next = ask(rank + 2 * splits);
  query.prepare(params, rotation, memory.squares);

  for (int tile = rank, stage = 0; tile < tiles.count(); tile += splits, stage ^= 1) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    warp.attend(query, stage);
    copy(tile + 2 * splits, stage, next);
    next = ask(tile + 3 * splits);
  }
  const Sinks<kOctets * kOctet> sinks(params.problem, unit);
  __syncthreads();
  warp.write_part();
  join(params, unit, memory.part, sinks, rotation, rank * kQuarters + quarter);
}

template <int kOctets>
Kernel kernel_of() {
  static_assert(kBlocksPerSm<kOctets> * (sizeof(NarrowMemory<kOctets>) + 1024) <= (228 << 10));
  return {reinterpret_cast<const void*>(narrow_attention<kOctets>), kQuarters * kWarpThreads,
          sizeof(NarrowMemory<kOctets>)};
}

}  // namespace

Kernel narrow_attention_kernel(int heads) {
  return heads == kOctet ? kernel_of<1>() : kernel_of<2>();
}

}  // namespace blockscale::gpu::sm90
