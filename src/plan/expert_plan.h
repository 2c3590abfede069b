// The fused expert kernel's tiles, and how it shares out its work.
//
// The host knows only an upper bound of the rows, since ids may name foreign experts. So it picks
// just the kernel, and the device picks a schedule by what sorting found.
#pragma once

#include <array>
#include <cmath>
#include <span>

#include "core/moe/workspace.h"
#include "core/shared_tile.h"
#include "plan/tiles.h"

namespace blockscale::plan {

// Narrow kernels stream weights past few rows. Broad ones keep the tensor cores busy.
enum class Breadth : uint8_t { kNarrow, kBroad };

// `expected_rows` is an expert's share if all ids are local.
constexpr Breadth choose_breadth(int expected_rows) {
  return expected_rows <= 24 ? Breadth::kNarrow : Breadth::kBroad;
}

inline constexpr int kExpertBlockK = 128;
inline constexpr int kExpertBlockUnits = kExpertBlockK / slab::kUnitK;
// Blocks of weights in the ring. More in flight would only lengthen the memory's queues.
inline constexpr int kMostExpertBlocks = 24;
inline constexpr int kMostFp8ExpertBlocks = 64;  // in K: their scales stay in shared memory

struct ExpertKernel {
  Pairing pairing;
  bool has_block_scales;  // of x, beside each row's scale
  Breadth breadth;

  constexpr bool is_narrow() const { return breadth == Breadth::kNarrow; }
  constexpr bool has_fp8_weights() const { return pairing == Pairing::kFp8Fp8; }
  constexpr int warpgroups() const { return is_narrow() ? 4 : 2; }  // that multiply
  constexpr int splits() const { return is_narrow() ? 3 : 1; }      // 1, 2, 4

  // There is a main loop for each multiple of this many rows, up to most_rows().
  constexpr int row_step() const { return is_narrow() ? 8 : ExpertWorkspace::kSpareRows; }
  constexpr int widths() const { return most_rows() / row_step(); }

  // Registers bound broad tiles. Under FP8, each sum takes two.
  constexpr int most_rows() const {
    if (is_narrow()) return 32;
    if (has_block_scales) return 176;
    return has_fp8_input(pairing) ? 208 : 224;
  }

  constexpr int block_row_bytes() const { return kExpertBlockK * (has_fp8_input(pairing) ? 1 : 2); }

  // For the stages, and the sums of a split K.
  constexpr int ring_bytes() const { return (has_fp8_weights() ? 200 : 204) << 10; }

  constexpr int unit_bytes() const {
    if (has_fp8_weights()) return slab::kRows * slab::kUnitK;
    if (has_fp8_input(pairing)) return sizeof(slab::E4m3Unit);
    return static_cast<int>(slab::unit_bytes_of(packed_format(pairing)));
  }
};

// Whether the first product picks its rows out of the tokens', so that no gather copies each token
// `top_k` times. With two slots or more, a chunk's tokens are numbered in 16 bits. Rows are
// picked anew for each group of slabs, so wide experts would lose more than the gather costs.
constexpr bool picks_rows(const ExpertKernel& kernel, int tokens, int top_k, int width) {
  static_assert(ExpertWorkspace::kMostRows / 2 <= 1 << 16);
  return kernel.pairing == Pairing::kMxfp4Fp8 && !kernel.has_block_scales && !kernel.is_narrow() &&
         top_k >= 2 && tokens * top_k >= 8192 && width <= 384;
}

struct ExpertShape {
  int slabs;   // to be written, which may be one more than the weight has
  int units;   // in a slab
  int blocks;  // of the grid
  bool may_split;
};

// A piece of work is one tile of rows times `warpgroups / split` slabs. Each warpgroup takes one
// slab, and every split-th block of its K. A stage holds `split` blocks of x, then two copies of
// their scales, then a block of weights for each warpgroup.
struct ExpertSchedule {
  int rows;  // the most that a tile may have
  int split_shift;
  int slab_tiles;  // for each tile of rows
  int stages;      // for each piece of work
  int weight_offset;
  int stage_bytes;
  int slots;

  BS_INLINE constexpr int split() const { return 1 << split_shift; }
  BS_INLINE constexpr int scale_bytes() const { return (rows + 15) / 16 * 64; }  // of one block
  BS_INLINE constexpr int inbox_bytes() const {  // for each warpgroup, at the ring's end
    return split_shift == 0 ? 0 : rows * slab::kRows * 4;
  }
};

// There is a candidate for each width and split; at most 32, so that a warp's lanes hold them all.
BS_INLINE constexpr ExpertSchedule candidate_schedule(const ExpertKernel& kernel,
                                                      const ExpertShape& shape, int number) {
  const int shift = number / kernel.widths() % kernel.splits();
  ExpertSchedule schedule{};
  schedule.rows = (number % kernel.widths() + 1) * kernel.row_step();
  schedule.split_shift = shift;
  schedule.slab_tiles = ceil_div(shape.slabs << shift, kernel.warpgroups());
  schedule.stages = (ceil_div(shape.units, kExpertBlockUnits) + schedule.split() - 1) >> shift;
  schedule.weight_offset = (schedule.rows * kernel.block_row_bytes() +
                            (kernel.has_block_scales ? 2 * schedule.scale_bytes() : 0))
                           << shift;
  if (kernel.has_fp8_weights())
    schedule.weight_offset = round_up(schedule.weight_offset, shared_tile::kAlignment);
  schedule.stage_bytes = round_up(
      schedule.weight_offset + kernel.warpgroups() * kExpertBlockUnits * kernel.unit_bytes(),
      shared_tile::kAlignment);
  schedule.slots = smaller(
      (kernel.ring_bytes() - kernel.warpgroups() * schedule.inbox_bytes()) / schedule.stage_bytes,
      kMostExpertBlocks / kernel.warpgroups());
  return schedule;
}

// Splitting K evens out the blocks' shares, but each slab then brings its own copy of x. A stage's
// weights count 64; the other figures follow timings on an H100.
class ScheduleCost {
 public:
  BS_INLINE ScheduleCost(const ExpertShape& shape, const ExpertSchedule& schedule)
      : rows_(schedule.rows),
        rounds_per_tile_(static_cast<float>(schedule.slab_tiles) /
                         static_cast<float>(shape.blocks)) {
    const bool is_split = schedule.split_shift > 0;
    const int stage = 64 + schedule.weight_offset / 2048;
    round_ = static_cast<float>(schedule.stages) * static_cast<float>(stage) +
             (is_split ? 64.0F : 32.0F);
    if (is_split && (!shape.may_split || schedule.slots < 4)) rows_ = -1;
  }

  BS_INLINE float of(const RowSummary& summary) const {
    if (summary.widest > rows_) return INFINITY;
    return ceilf(static_cast<float>(summary.tiles) * rounds_per_tile_ - 1e-3F) * round_;
  }

 private:
  int rows_;
  float rounds_per_tile_;
  float round_;
};

}  // namespace blockscale::plan
