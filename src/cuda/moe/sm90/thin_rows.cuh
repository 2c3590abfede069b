// Quantizes rows of bfloat16 into shared memory, as wgmma's B operand, with one scale a row.
//
// A warp takes pieces of 512 columns, and holds a few in registers while their rows' largest values
// are found. So each value is read once. Rows beyond the count keep what they held: no sum mixes
// two rows, and theirs are dropped.
#pragma once

#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"
#include "cuda/moe/sm90/thin_block.cuh"

namespace blockscale::gpu::sm90::thin_experts {

inline constexpr int kPieceColumns = kWarpThreads * kChunk;

__device__ __forceinline__ void prefetch_if(bool condition, const void* address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(int{condition}),
      "l"(address)
      : "memory");
}

// The largest magnitude_bits() of a warp's chunks of bfloat16.
__device__ __forceinline__ uint32_t piece_amax(const RawChunk<kChunk>& chunk) {
  uint32_t halves = 0;
  BS_UNROLL
  for (int i = 0; i < kChunk / 2; ++i) halves = __vmaxu2(halves, chunk.words[i] & 0x7FFF7FFF);
  return __reduce_max_sync(~0U, larger(halves << 16, halves & 0xFFFF0000));
}

// The team is both warpgroups for x, and one for h, which also waits for the prior kernel here.
// Lane l's `source_row` becomes row l. Nothing is overwritten before the whole team has arrived.
template <int kWidth, bool kIsX>
__device__ __forceinline__ void stage_rows(const Block& block, const MatrixView& source,
                                           uint32_t source_row, uint32_t count, uint8_t* target) {
  constexpr uint32_t kWarps = kIsX ? kConsumerWarps : 4;
  constexpr uint32_t kPieces = kWarps * Team::kWarpPieces;
  constexpr uint32_t kBox = shared_tile::kRowBytes;
  static_assert(kPieces * kPieceColumns >= 2 * plan::ThinMoePlan::kMaxColumns);
  const auto meet = [&] { kIsX ? block.meet_consumers() : block.meet_warpgroup(); };
  Team& team = block.header.teams[kIsX ? 0 : block.warpgroup];
  const auto columns = static_cast<uint32_t>(source.columns);
  const auto stride = static_cast<uint32_t>(source.row_stride);
  const uint32_t shift = 32 - __clz((columns - 1) / kPieceColumns);  // of the pieces in a row
  const uint32_t lane = threadIdx.x % kWarpThreads;
  uint32_t turn = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < count; first += kPieces >> shift, turn ^= 1) {
    // The shuffle keeps what follows from it from being held in registers across turns.
    const uint32_t warp = uniform(block.warp % kWarps);
    const auto piece = [&](int i) { return i * kWarps + warp; };
    const auto row = [&](int i) { return first + (piece(i) >> shift); };
    const auto column = [&](int i) {
      return (piece(i) & ((1U << shift) - 1)) * kPieceColumns + lane * kChunk;
    };
    const uint16_t* sources[Team::kWarpPieces];
    BS_UNROLL
    for (int i = 0; i < Team::kWarpPieces; ++i) {
      sources[i] = static_cast<const uint16_t*>(source.data) + column(i) +
                   uint64_t{__shfl_sync(~0U, source_row, row(i))} * stride;
    }
    if (!kIsX) {
      // Only a use keeps the addresses' arithmetic ahead of the wait.
      BS_UNROLL
      for (int i = 0; i < Team::kWarpPieces; ++i)
        prefetch_if(row(i) < count && column(i) == 0, sources[i]);
      begin_kernel();
    }
    RawChunk<kChunk> chunks[Team::kWarpPieces];
    BS_UNROLL
    for (int i = 0; i < Team::kWarpPieces; ++i) {
      BS_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint4 four =
            load_or_zero(row(i) < count && column(i) < columns, sources[i] + 8 * half);
        uint32_t* words = chunks[i].words + 4 * half;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
      }
    }
    BS_UNROLL
    for (int i = 0; i < Team::kWarpPieces; ++i) {
      const uint32_t amax = piece_amax(chunks[i]);
      if (lane == 0) team.maxima[turn][piece(i)] = amax;
    }
    if constexpr (kIsX) {
      // racecheck does not follow a named barrier here.
      cuda::ptx::mbarrier_arrive(&block.header.has_maxima);
      sleep_until(block.header.has_maxima, turn);
    } else {
      meet();
    }
    // Lane l finds the scale of piece l's row.
    uint32_t amax = team.maxima[turn][lane % kPieces];
#pragma unroll 1
    for (int distance = 1; distance < 1 << shift; distance *= 2)
      amax = larger(amax, __shfl_xor_sync(~0U, amax, distance));
    const float lane_scale = kIsX ? input_scale(amax).value : fp8_block_scale(hidden_rule(), amax);
    const float lane_inverse = kIsX ? input_scale(amax).inverse : reciprocal_magnitude(lane_scale);
    BS_UNROLL
    for (int i = 0; i < Team::kWarpPieces; ++i) {
      if (row(i) >= count) break;
      const float scale = __shfl_sync(~0U, lane_scale, piece(i));
      const float inverse = __shfl_sync(~0U, lane_inverse, piece(i));
      if (column(i) == 0) team.scales[row(i)] = scale;
      float values[kChunk];
      chunks[i].convert(DType::kBFloat16, values);
      const int in_box = shared_tile::byte_offset(row(i) % kWidth, lane * kChunk % kBox);
      store_shared_if(column(i) < round_up(columns, Launch::kStageColumns),
                      target + column(i) / kBox * (kWidth * kBox) + in_box,
                      encode_fp8(values, scale, inverse));
    }
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  meet();
}

}  // namespace blockscale::gpu::sm90::thin_experts
