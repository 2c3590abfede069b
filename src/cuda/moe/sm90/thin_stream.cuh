// A job's way through a warpgroup's ring: the loader's side, and the consumers'.
//
// A stage is eight units of packed weights, or a box of 128 columns of FP8. Either way a thread's
// sums are for one pair of rows. Float32 takes over from the tensor cores after each stage.
#pragma once

#include "core/gemm/slab_e4m3.h"
#include "cuda/moe/sm90/thin_block.cuh"

namespace blockscale::gpu::sm90::thin_experts {

inline constexpr int kStageUnits = Launch::kStageColumns / slab::kUnitK;
inline constexpr int kBoxColumns = shared_tile::kRowBytes;

using Position = RingPosition<Launch::kMaxSlots>;

// Only a job's first stage brings the factors and the footer.
struct PackedStage {
  slab::E4m3Unit units[kStageUnits];
  float2 factors[slab::kRowPairs];
  slab::Footer footer;
};
static_assert(sizeof(PackedStage) <= Launch::kSlotBytes);
static_assert(Launch::kSlotBytes % shared_tile::kAlignment == 0);

// One of 1, 2 or 4 `parts`, which are runs of a slab's stages. It has at least one.
struct Job {
  bool is_shared;
  bool is_fp8;
  int expert;
  int slab;
  int begin;
  int end;

  __device__ Job(const Params& params, bool is_shared, int expert, int slab, int columns, int part,
                 int parts)
      : is_shared(is_shared),
        is_fp8(is_shared && params.is_shared_fp8()),
        expert(expert),
        slab(slab) {
    const int stages = is_fp8 ? columns / kBoxColumns : ceil_div(columns, Launch::kStageColumns);
    begin = stages * part >> parts / 2;
    end = stages * (part + 1) >> parts / 2;
  }
};

// One thread runs it.
class Loader {
 public:
  __device__ Loader(const Params& params, const Block& block)
      : params_(params), block_(block), policy_(l2_policy(Eviction::kFirst)) {}

  // Asks the L2 for some stages, counted from the job's first.
  __device__ void prefetch(const Job& job, int from, int to) const {
    const ExpertWeights& weights = params_.packed[job.is_shared];
#pragma unroll 1
    for (int stage = job.begin + from; stage < smaller(job.begin + to, job.end); ++stage) {
      if (job.is_fp8) {
        const int corner[4] = {stage * kBoxColumns, 0, 0, job.slab * kSlabOctets};
        prefetch_box_to_l2(params_.shared_map, corner);
      } else {
        prefetch_bytes_to_l2(units(weights, job, stage), unit_bytes(weights, stage));
      }
    }
  }

  // Likewise into the ring.
  __device__ void load(const Job& job, int from = 0, int to = kMaxDimension) {
#pragma unroll 1
    for (int stage = job.begin + from; stage < smaller(job.begin + to, job.end); ++stage) {
      sleep_until(block_.ring().empty[position_.slot], position_.phase ^ 1);
      uint64_t* full = &block_.ring().full[position_.slot];
      uint8_t* slot = block_.slots + position_.slot * Launch::kSlotBytes;
      if (job.is_fp8) {
        const int corner[4] = {stage * kBoxColumns, 0, 0, job.slab * kSlabOctets};
        arrive_expecting(full, slab::kRows * kBoxColumns);
        load_box(slot, params_.shared_map, corner, full, policy_);
      } else {
        load_packed(job, stage, *reinterpret_cast<PackedStage*>(slot), full);
      }
      position_.advance(params_.launch.slots);
    }
  }

 private:
  static constexpr int kSlabOctets = slab::kRowPairs / 8;  // of pairs
  static constexpr int kUnitBytes = sizeof(PackedStage::units);

  static __device__ const uint8_t* units(const ExpertWeights& weights, const Job& job, int stage) {
    return weights.units + job.expert * weights.step + job.slab * weights.slab_bytes +
           stage * kUnitBytes;
  }
  static __device__ int unit_bytes(const ExpertWeights& weights, int stage) {
    return smaller(kUnitBytes, weights.slab_bytes - stage * kUnitBytes);
  }

  __device__ void load_packed(const Job& job, int stage, PackedStage& slot, uint64_t* full) const {
    const ExpertWeights& weights = params_.packed[job.is_shared];
    const bool is_first = stage == job.begin;
    arrive_expecting(full, is_first ? sizeof slot : kUnitBytes);
    const uint8_t* source = units(weights, job, stage);
    const int bytes = unit_bytes(weights, stage);
    load_bytes(slot.units, source, bytes, full, policy_);
    // Half a stage comes twice. The copy meets zeros, but what was there might decode to NaN.
    if (bytes < kUnitBytes) load_bytes(slot.units + kStageUnits / 2, source, bytes, full, policy_);
    if (!is_first) return;
    const int64_t offset = job.expert * weights.step;
    const uint64_t policy = l2_policy(Eviction::kNormal);
    load_bytes(slot.factors, weights.factors + offset + job.slab * kSlabFactorBytes,
               kSlabFactorBytes, full, policy);
    load_bytes(&slot.footer, weights.footer + offset, sizeof slot.footer, full, policy);
  }

  const Params& params_;
  const Block& block_;
  uint64_t policy_;
  Position position_;
};

// The scales of an FP8 job's two rows, with their loads in flight. Lane l has those of stage l.
struct Fp8Scales {
  uint32_t bits[2] = {};
  float factors[2] = {};

  __device__ void fetch(const Params& params, const Job& job) {
    const Fp8View& weight = params.shared_fp8;
    const int column = smaller(job.begin + lane_index(), job.end - 1) * kBoxColumns;
    const int pair = job.slab * slab::kRowPairs + warpgroup_thread() / 4;
    BS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int64_t row = gate_up_row(params.shared_order, weight.rows >> 1, pair, r);
      bits[r] = load_scale_bits(weight, row >> 7, column);
      factors[r] = load(weight.global_scale, row);
    }
  }
};

template <int kWidth>
class Multiplier {
 public:
  using Sums = float[kWidth / 2];

  __device__ Multiplier(const Params& params, const Block& block, const uint8_t* input)
      : params_(params), block_(block), input_(shared_address(input)) {}

  // The sums have the weight's scales, but not the input's.
  __device__ void run(const Job& job, const Fp8Scales& scales, Sums& sums) {
    BS_UNROLL
    for (float& sum : sums) sum = 0;
    float2 factors = {scales.factors[0], scales.factors[1]};
    if (__any_sync(~0U, job.is_fp8)) {
      add_fp8(job, scales, sums);
    } else {
      block_.ring().wait_until_full(position_);
      factors = packed().factors[warpgroup_thread() / 4];
      // The vote also uses the factors, which must have left the slot before it is marked empty.
      // Either loop is right for any weight that is not extreme.
      const bool is_slow = packed().footer.is_extreme != 0 || isnan(factors.x + factors.y);
      __any_sync(~0U, is_slow) ? add_packed<true>(job, sums) : add_packed<false>(job, sums);
    }
    BS_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) sums[i] *= i / 2 % 2 == 0 ? factors.x : factors.y;
  }

 private:
  static constexpr int kBoxBytes = kWidth * shared_tile::kRowBytes;
  static constexpr int kBoxSteps = shared_tile::kRowBytes / kStepBytes;

  __device__ const uint8_t* slot() const {
    return block_.slots + position_.slot * Launch::kSlotBytes;
  }
  __device__ const PackedStage& packed() const {
    return *reinterpret_cast<const PackedStage*>(slot());
  }
  __device__ uint64_t input_box(int box) const {
    return shared_tile::descriptor(input_, box * (kBoxBytes / 16));
  }

  __device__ void end_stage(Sums& part) {
    wgmma_wait<0>();
    pin(part);
    block_.ring().mark_empty(position_);
    position_.advance(params_.launch.slots);
  }

  // The second box's units are decoded while the tensor cores multiply the first's.
  template <bool kIsExtreme>
  __device__ void add_packed(const Job& job, Sums& sums) {
    int stage = job.begin;
#pragma unroll 1
    do {
      block_.ring().wait_until_full(position_);
      uint2 codes[kStageUnits];
      uint32_t levels[kStageUnits];
      BS_UNROLL
      for (int u = 0; u < kStageUnits; ++u) {
        const slab::E4m3Unit& unit = packed().units[u];
        codes[u] = reinterpret_cast<const uint2*>(unit.codes)[warpgroup_thread()];
        levels[u] = unit.scales[warpgroup_thread() / 4];
      }
      const uint64_t b = input_box(2 * stage);
      uint32_t a[kStageUnits][4];
      Sums part;
      BS_UNROLL
      for (int box = 0; box < 2; ++box) {
        BS_UNROLL
        for (int u = box * kBoxSteps; u < (box + 1) * kBoxSteps; ++u) {
          slab::e4m3::decode(codes[u].x, codes[u].y, levels[u], kIsExtreme, a[u]);
          pin(a[u]);
        }
        wgmma_fence();
        BS_UNROLL
        for (int step = 0; step < kBoxSteps; ++step) {
          wgmma_e4m3(part, a[box * kBoxSteps + step],
                     b + (box * kBoxBytes + step * kStepBytes) / 16, box + step > 0);
        }
        wgmma_commit();
      }
      end_stage(part);
      BS_UNROLL
      for (int i = 0; i < kWidth / 2; ++i) sums[i] += part[i];
    } while (++stage < job.end);
  }

  __device__ void add_fp8(const Job& job, const Fp8Scales& scales, Sums& sums) {
    const ScaleType type = params_.shared_fp8.scale_type;
    const float held[2] = {scale_to_float(type, scales.bits[0]),
                           scale_to_float(type, scales.bits[1])};
    int stage = job.begin;
#pragma unroll 1
    do {
      const float own[2] = {__shfl_sync(~0U, held[0], stage - job.begin),
                            __shfl_sync(~0U, held[1], stage - job.begin)};
      const uint64_t a = shared_tile::descriptor(shared_address(slot()), 0);
      const uint64_t b = input_box(stage);
      Sums part;
      block_.ring().wait_until_full(position_);
      wgmma_fence();
      BS_UNROLL
      for (int step = 0; step < kBoxSteps; ++step)
        wgmma_e4m3(part, a + step * kStepBytes / 16, b + step * kStepBytes / 16, step > 0);
      wgmma_commit();
      end_stage(part);
      BS_UNROLL
      for (int i = 0; i < kWidth / 2; ++i) sums[i] = fmaf(part[i], own[i / 2 % 2], sums[i]);
    } while (++stage < job.end);
  }

  const Params& params_;
  const Block& block_;
  uint32_t input_;
  Position position_;
};

}  // namespace blockscale::gpu::sm90::thin_experts
