// The logits kernel's shared memory, and how an entry's queries get there.
#pragma once

#include <cub/block/block_scan.cuh>

#include "core/shared_tile.h"
#include "cuda/common/chunks.cuh"
#include "cuda/sm90/key_decoders.cuh"
#include "cuda/sm90/ring.cuh"
#include "plan/logits_plan.h"

namespace blockscale::gpu::sm90 {

inline constexpr int kLogitsGroups = 4;
inline constexpr int kLogitsThreads = kLogitsGroups * 128;

template <indexer::Operand kType, indexer::KeyFormat kFormat, bool kPaired>
struct LogitsConfig {
  static constexpr indexer::Operand kOperand = kType;
  static constexpr bool kIsPaired = kPaired;
  static constexpr indexer::KeyFormat kKeyFormat = kFormat;
  using Key = Quarter<kType, kFormat>;
  static constexpr int kSteps = Key::kRegisters / 2;  // of wgmma, for one tile
  static constexpr int kBoxes = kSteps / 4;
  static constexpr int kBoxBytes = plan::kTileHeads * shared_tile::kRowBytes;
};

struct LogitsParams {
  indexer::LogitsProblem problem;
  plan::LogitsPlan plan;
  int thread_entries;  // whose work each thread adds up
  float share;         // one block's, rounded up
  int ahead;
};

// Position p of the row goes to out[p], if it is one of the `count` from `start` on.
struct alignas(16) LogitsRow {
  float* out;
  int start;
  uint32_t count;
};

using CostScan = cub::BlockScan<uint32_t, kLogitsThreads, cub::BLOCK_SCAN_WARP_SCANS>;

template <class C>
struct alignas(shared_tile::kAlignment) LogitsStorage {
  uint8_t queries[plan::kMostHeadTiles][C::kBoxes][C::kBoxBytes];
  // A thread needs those of heads 8 j + 2 quarter and the next, which lie together for two j.
  float4 weights[plan::kMostHeadTiles][4][4];
  LogitsRow rows[2 * plan::kMostHeadTiles];
  CostScan::TempStorage scan;
  plan::Share share;
};

struct Head {
  int row;
  int number;
  bool exists;
};

// `column` counts through all tiles.
template <class C>
__device__ __forceinline__ Head head_at(const LogitsParams& params, plan::RowRun rows,
                                        uint32_t column) {
  uint32_t row = column / (C::kIsPaired ? plan::kTileHeads / 2 : plan::kTileHeads);
  uint32_t number = column % (C::kIsPaired ? plan::kTileHeads / 2 : plan::kTileHeads);
  if (!C::kIsPaired && params.plan.row_tiles > 1) {
    number += row % params.plan.row_tiles * plan::kTileHeads;
    row /= params.plan.row_tiles;
  }
  return {rows.first + static_cast<int>(row), static_cast<int>(number),
          static_cast<int>(row) < rows.count && static_cast<int>(number) < params.problem.heads()};
}

template <class C>
__device__ __forceinline__ void prefetch_queries(const LogitsParams& params, plan::RowRun rows) {
  const indexer::Queries& q = params.problem.q;
  const Head head = head_at<C>(params, rows, threadIdx.x);
  if (!head.exists) return;
  prefetch_to_l2(indexer::head_of(q, head.row, head.number).codes);
  if (head.number % 8 == 0) prefetch_chunk<false>(q.weights, head.row, head.number);
}

// Four threads take a head; those that only pad a tile are zeros.
template <class C, indexer::KeyFormat kFormat>
__device__ __forceinline__ void stage_heads(const LogitsParams& params, LogitsStorage<C>& shared,
                                            plan::RowRun rows, int columns) {
  constexpr int kPassHeads = kLogitsThreads / 4;
  constexpr int kBatch = 2;  // passes whose loads are in flight together
#pragma unroll 1
  for (int first = threadIdx.x / 4; __any_sync(~0U, first < columns);
       first += kBatch * kPassHeads) {
    Quarter<C::kOperand, kFormat> quarters[kBatch];
    BS_UNROLL
    for (int pass = 0; pass < kBatch; ++pass) {
      const Head head = head_at<C>(params, rows, first + pass * kPassHeads);
      if (head.exists)
        quarters[pass].load(indexer::head_of(params.problem.q, head.row, head.number));
    }
    BS_UNROLL
    for (int pass = 0; pass < kBatch; ++pass) {
      const uint32_t column = first + pass * kPassHeads;
      if (__any_sync(~0U, column >= columns)) break;
      BS_UNROLL
      for (int i = 0; i < 2 * C::kSteps; i += 4) {
        uint8_t* box = shared.queries[column / plan::kTileHeads][i / 8];
        const int head = column % plan::kTileHeads / 8 * 8 + lane_index() % 8;
        const auto& mine = quarters[pass];
        store_matrices(
            box + shared_tile::byte_offset(head, (i % 8 + lane_index() / 8) * 16),
            {mine.operand(i), mine.operand(i + 1), mine.operand(i + 2), mine.operand(i + 3)});
      }
    }
  }
}

// Lane r of each warp brings the range of the entry's row r.
template <class C>
__device__ __forceinline__ void stage_queries(const LogitsParams& params, LogitsStorage<C>& shared,
                                              plan::RowRun rows, const indexer::Range& range) {
  const indexer::LogitsProblem& problem = params.problem;
  const int columns = params.plan.tiles_of(rows.count) * plan::kTileHeads;
  const Head head = head_at<C>(params, rows, threadIdx.x);
  const uint32_t weight_bits =
      head.exists ? load_bits(problem.q.weights, head.row, head.number) : 0;
  __syncthreads();  // the last entry's are no longer read
  if (C::kOperand != indexer::Operand::kBf16 || problem.q.format == indexer::KeyFormat::kFp8) {
    stage_heads<C, indexer::KeyFormat::kFp8>(params, shared, rows, columns);
  } else if constexpr (C::kOperand == indexer::Operand::kBf16) {
    stage_heads<C, indexer::KeyFormat::kMxfp4>(params, shared, rows, columns);
  }
  const uint32_t column = threadIdx.x;
  reinterpret_cast<float*>(&shared.weights[column / 64][column / 16 % 4]
                                          [column / 2 % 4])[column / 8 % 2 * 2 + column % 2] =
      element_to_float(problem.q.weights.dtype, weight_bits);
  if (threadIdx.x < 2 * plan::kMostHeadTiles) {
    shared.rows[threadIdx.x] = {
        problem.out + (rows.first + threadIdx.x) * problem.out_stride - problem.origin(range),
        range.start, static_cast<uint32_t>(range.end - range.start)};
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
}

}  // namespace blockscale::gpu::sm90
