// Two spare warps of the first product quantize h, while the tensor cores go on with later tiles.
//
// A row's scale spans all pieces of its tile, which other blocks multiply. So blocks count a tile's
// stored pieces, and each piece brings a share of the rows, to be quantized once the count is full.
// No block waits for another: rows that were not reached keep kUnquantized as their scale, and the
// next kernel takes them.
#pragma once

#include <cuda/atomic>

#include "cuda/device/encode.cuh"
#include "cuda/moe/sm90/config.cuh"

namespace blockscale::gpu::sm90 {

// A whole warp calls this. It has few registers, so it reads the row twice.
__device__ __forceinline__ void quantize_hidden_row(const ExpertParams& params, int row) {
  constexpr int kWarpColumns = kWarpThreads * kChunk;
  const MatrixView h{params.out + row * params.out_stride, DType::kBFloat16, 1, params.channels, 0};
  uint32_t pair = 0;
#pragma unroll 2
  for (int column = lane_index() * kChunk; column < params.channels; column += kWarpColumns) {
    const RawChunk<kChunk> raw = fetch_chunk<true>(h, 0, column);
    BS_UNROLL
    for (int i = 0; i < kChunk / 2; ++i) pair = __vmaxu2(pair, raw.words[i] & 0x7FFF7FFF);
  }
  const uint32_t amax = __reduce_max_sync(~0U, larger(pair << 16, pair & 0xFFFF0000));
  const float scale = fp8_block_scale(hidden_rule(), amax);
  if (lane_index() == 0) params.h_scales[row] = scale;
  const int row_bytes = round_up(params.channels, StagedRows::kAlignment);
  uint8_t* codes = params.h_codes + int64_t{row} * row_bytes;
#pragma unroll 1
  for (int column = lane_index() * kChunk; column < row_bytes; column += kWarpColumns) {
    float values[kChunk];
    load_chunk<true>(h, 0, column, values);
    *reinterpret_cast<uint4*>(codes + column) = encode_fp8(values, scale);
  }
}

// Each lane remembers this warp's rows of one recent piece.
template <class C>
__device__ __forceinline__ void run_quantizer(const ExpertParams& params, ExpertStorage<C>& shared,
                                              int warp) {
  const auto counter = [&](int tile) {
    return cuda::atomic_ref<int, cuda::thread_scope_device>(params.tiles[tile].siblings);
  };
  int tile = 0;
  int row = 0;
  int end = 0;
  for (uint32_t turn = 0;; ++turn) {
    const auto entry = RingPosition<kExpertQueueSlots>::after(turn);
    shared.queue.wait_until_full(entry);
    const ExpertWork& work = shared.slots[entry.slot].work;
    if (uniform(work.tile.rows) == 0) return;
    const int pieces = shared.schedule.slab_tiles;
    const plan::RowRange share = plan::share_of_rows(
        work.tile, work.first_slab / C::kWarpgroups * kQuantizers + warp, pieces * kQuantizers);
#pragma unroll 1
    for (int each = share.begin + lane_index(); each < share.end; each += kWarpThreads)
      params.h_scales[each] = kUnquantized;
    if (lane_index() == turn % kWarpThreads) tile = work.number, row = share.begin, end = share.end;
    while (!__all_sync(~0U, shared.stored.is_full(entry))) {
      const bool is_ready =
          row < end && counter(tile).load(cuda::memory_order_acquire) / RowTile::kPiece == pieces;
      const int lane = __ffs(__ballot_sync(~0U, is_ready)) - 1;
      if (lane < 0) break;
      __syncwarp();
      const int next = __shfl_sync(~0U, row, lane);
      if (lane_index() == lane) ++row;
      quantize_hidden_row(params, next);
    }
    shared.stored.sleep_until_full(entry);
    if (warp == 0 && lane_index() == 0)
      counter(work.number).fetch_add(RowTile::kPiece, cuda::memory_order_release);
    shared.queue.mark_empty(entry);
  }
}

}  // namespace blockscale::gpu::sm90
