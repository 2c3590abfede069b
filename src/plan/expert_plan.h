// The fused expert kernel's tiles, and how it shares out its work.
//
// The host knows only an upper bound of the rows, since ids may name foreign experts. So it picks
// just the kernel, and the device derives the rest from what sorting found.
#pragma once

#include <array>
#include <span>

#include "core/expert_workspace.h"
#include "core/shared_tile.h"
#include "plan/tiles.h"

namespace blockscale::plan {

// Narrow kernels stream weights past few rows. Broad ones keep the tensor cores busy.
enum class Breadth : uint8_t { kNarrow, kBroad, kX1, kX2 };

// The numbers of rows that a main loop is compiled for.
inline constexpr std::array kX1Widths = {8, 16, 32};
inline constexpr std::array kNarrowWidths = {8, 16, 24, 32, 48, 64};
inline constexpr std::array kBroadWidths = {16,  32,  48,  64,  80,  96,  112,
                                            128, 144, 160, 176, 192, 208, 224};

inline constexpr int kExpertBlockK = 128;
inline constexpr int kExpertBlockUnits = kExpertBlockK / slab::kUnitK;
inline constexpr int kMostExpertStages = 16;

struct ExpertKernel {
  Pairing pairing;
  bool has_block_scales;  // of x, beside each row's scale
  Breadth breadth;

  constexpr bool is_narrow() const { return breadth != Breadth::kBroad; }
  constexpr int groups() const {
    return is_narrow() && breadth != Breadth::kX2 ? 4 : 2;
  }  // consumer warpgroups

  constexpr std::span<const int> widths() const {
    if (breadth == Breadth::kX1) return kX1Widths;
    if (is_narrow())
      return std::span(kNarrowWidths).first(kNarrowWidths.size() - (has_block_scales ? 1 : 0));
    // Under FP8, each sum takes two registers.
    const int dropped = has_block_scales ? 3 : has_fp8_input(pairing) ? 1 : 0;
    return std::span(kBroadWidths).first(kBroadWidths.size() - dropped);
  }

  // x comes in boxes of this many rows, or of four times as many.
  constexpr int box_rows() const { return is_narrow() ? 8 : ExpertWorkspace::kSpareRows; }
  constexpr int block_row_bytes() const { return kExpertBlockK * (has_fp8_input(pairing) ? 1 : 2); }

  constexpr int unit_bytes() const {
    if (has_fp8_input(pairing)) return sizeof(slab::E4m3Unit);
    return pairing == Pairing::kNvfp4Bf16 ? sizeof(slab::Unit<Format::kNvfp4>)
                                          : sizeof(slab::Unit<Format::kMxfp4>);
  }

  // The shared memory for the stages, and for the sums of a split K.
  constexpr int ring_bytes() const { return (is_narrow() ? 220 : 204) << 10; }
};

// `expected_rows` is an expert's share if all ids are local.
constexpr Breadth choose_breadth(int expected_rows) {
  return expected_rows <= 48 ? Breadth::kNarrow : Breadth::kBroad;
}

struct ExpertShape {
  int slabs;   // to be written, which may be more than the weight has
  int units;   // in a slab
  int blocks;  // of the grid
  int most_split_shift;
  int forced = -1;
  int most_slots = kMostExpertStages;
};

// A piece of work is one tile of rows times `groups / split` slabs. Each warpgroup takes one slab,
// and every split-th block of its K. A stage holds `split` blocks of x, then their scales, then a
// block of weights for each warpgroup.
struct ExpertSchedule {
  int split_shift;
  int slab_tiles;   // for each tile of rows
  int stages;       // for each piece of work
  int x_bytes;      // of one block
  int scale_bytes;  // of one block, in one of two copies
  int weight_offset;
  int stage_bytes;
  int slots;
  int inbox_bytes;  // for each warpgroup, after the stages

  BS_INLINE constexpr int split() const { return 1 << split_shift; }
};

BS_INLINE constexpr ExpertSchedule make_schedule(const ExpertKernel& kernel,
                                                 const ExpertShape& shape, int widest, int shift) {
  ExpertSchedule schedule{};
  schedule.split_shift = shift;
  const int rows = round_up(larger(widest, 1), kernel.box_rows());
  schedule.slab_tiles = ceil_div(shape.slabs << shift, kernel.groups());
  schedule.stages = (ceil_div(shape.units, kExpertBlockUnits) + schedule.split() - 1) >> shift;
  schedule.x_bytes = rows * kernel.block_row_bytes();
  schedule.scale_bytes = kernel.has_block_scales ? round_up(rows, 16) * 4 : 0;
  schedule.weight_offset = (schedule.x_bytes + 2 * schedule.scale_bytes) << shift;
  schedule.stage_bytes =
      round_up(schedule.weight_offset + kernel.groups() * kExpertBlockUnits * kernel.unit_bytes(),
               shared_tile::kAlignment);
  schedule.inbox_bytes = shift == 0 ? 0 : rows * slab::kRows * 4;
  return schedule;
}

// Splitting K evens out the blocks' shares, but each slab then brings its own copy of x.
BS_INLINE constexpr ExpertSchedule choose_schedule(const ExpertKernel& kernel,
                                                   const ExpertShape& shape,
                                                   const RowSummary& summary) {
  const auto room = [&](const ExpertSchedule& schedule) {
    return kernel.ring_bytes() - kernel.groups() * schedule.inbox_bytes;
  };
  const auto cost = [&](const ExpertSchedule& schedule) {
    const int rounds = ceil_div(summary.tiles * schedule.slab_tiles, shape.blocks);
    const int stage = 64 + (schedule.weight_offset >> 10);
    const int ending = schedule.split_shift == 0 ? 32 : 64;
    return int64_t{rounds} * (int64_t{schedule.stages} * stage + ending);
  };
  ExpertSchedule best = make_schedule(kernel, shape, summary.widest, 0);
  BS_UNROLL
  for (int shift = 1; kernel.is_narrow() && 1 << shift <= kernel.groups(); ++shift) {
    const ExpertSchedule other = make_schedule(kernel, shape, summary.widest, shift);
    if (shift <= shape.most_split_shift && 4 * other.stage_bytes <= room(other) &&
        (shape.forced >= 0 ? shift <= shape.forced : cost(other) < cost(best))) {
      best = other;
    }
  }
  best.slots = smaller(room(best) / best.stage_bytes, shape.most_slots);
  return best;
}

}  // namespace blockscale::plan
