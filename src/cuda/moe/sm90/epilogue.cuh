// The expert kernel's epilogue: the activation after gate and up, and only the scales after down.
//
// A thread's sums[4 * j + 2 * r + t] is for weight row 2 * (thread / 4) + r, and for row
// 8 * j + 2 * (thread % 4) + t of the tile. With a gate, that pair of weight rows makes one column,
// and otherwise two. Narrow kernels store from there. Broad ones turn 32 rows at a time in shared
// memory, and store 16 bytes a thread.
#pragma once

#include "cuda/device/pairs.cuh"
#include "cuda/moe/sm90/config.cuh"

namespace blockscale::gpu::sm90 {

// What becomes of the sums. Each ending has its own copy of the stores, and a launch runs only one.
struct PlainEnding {
  static constexpr bool kActivates = false;
  static constexpr bool kIsGated = false;
};

template <ActivationKind kActivation>
struct ActivatedEnding {
  static constexpr ActivationKind kKind = kActivation;
  static constexpr bool kActivates = true;
  static constexpr bool kIsGated = is_gated(kKind);
};

template <class C>
class ExpertEpilogue {
 public:
  // `slab` counts from the work's first.
  __device__ ExpertEpilogue(const ExpertParams& params, const ExpertSlot<C>& slot, Consumer me,
                            int slab)
      : params_(params), slot_(slot), me_(me), slab_(slab) {
    if (C::kIsNarrow) fetch_bias();
  }

  // `turn` says which of the warpgroup's staging buffers is next.
  __device__ void run(ExpertStorage<C>& shared, int& turn, const typename C::Sums& sums) {
    if (!C::kIsNarrow) fetch_bias();
    factors_ =
        reinterpret_cast<const float2*>(slot_.factors)[slab_ * slab::kRowPairs + me_.thread / 4];
    if constexpr (!C::kIsFp8) {
      const float factor = slab::decode_factor(C::kMayBeExtreme && slot_.footer.is_extreme != 0);
      factors_ = {factors_.x * factor, factors_.y * factor};
    }
    if (!params_.activates) return store<PlainEnding>(shared, turn, sums);
    with_activation(params_.activation_kind, [&]<ActivationKind kKind>() {
      store<ActivatedEnding<kKind>>(shared, turn, sums);
    });
  }

 private:
  template <class Ending>
  __device__ __forceinline__ void store(ExpertStorage<C>& shared, int& turn,
                                        const typename C::Sums& sums) const {
    if constexpr (C::kIsNarrow) {
      store_direct<Ending>(sums);
    } else {
      store_staged<Ending>(shared, turn, sums);
    }
  }

  __device__ int slab() const { return slot_.work.first_slab + slab_; }
  __device__ int row_pair() const { return slab() * slab::kRowPairs + me_.thread / 4; }

  __device__ uint16_t* out_row(int row) const { return slot_.out + row * params_.out_stride; }

  __device__ void fetch_bias() {
    if (params_.bias.data == nullptr) return;
    BS_UNROLL
    for (int part = 0; part < 2; ++part) {
      bias_bits_[part] = load_bits(params_.bias, slot_.work.tile.expert,
                                   gate_up_row(params_.bias_order, params_.row_pairs,
                                               smaller(row_pair(), params_.row_pairs - 1), part));
    }
  }

  // The results of rows 8 * j on. With a gate, one pair holds both rows' h; else there is a pair
  // for each row.
  template <class Ending>
  __device__ uint2 finish(const typename C::Sums& sums, int j, float2 bias, uint32_t mask) const {
    const float* quad = &sums[4 * j];
    const auto value = [&](int r, int t) {
      const float factor = r == 0 ? factors_.x : factors_.y;
      const float term = r == 0 ? bias.x : bias.y;
      if (!C::kHasFp8Weights || !Ending::kActivates) return fmaf(quad[2 * r + t], factor, term);
      return bits_float(bf16_pair(0, quad[2 * r + t] * factor)) + term;  // as sum_type() says
    };
    const auto result = [&](int r, int t) {
      if constexpr (Ending::kActivates) {
        return activate<Ending::kKind>(params_.activation, value(0, t), value(r, t));
      } else {
        return value(r, t);
      }
    };
    if (Ending::kIsGated) return {bf16_pair(result(1, 0), result(1, 1)) & mask, 0};
    return {bf16_pair(result(0, 0), result(1, 0)) & mask,
            bf16_pair(result(0, 1), result(1, 1)) & mask};
  }

  template <class Ending>
  __device__ float2 bias() const {
    if (!Ending::kActivates) return {0, 0};
    return {element_to_float(params_.bias.dtype, bias_bits_[0]),
            element_to_float(params_.bias.dtype, bias_bits_[1])};
  }

  template <class Ending>
  __device__ uint32_t padding_mask() const {
    return !Ending::kActivates || row_pair() < params_.row_pairs ? ~0U : 0;
  }

  template <class Ending>
  __device__ void store_direct(const typename C::Sums& sums) const {
    const int column = Ending::kIsGated ? row_pair() : 2 * row_pair();
    const int rows = slot_.work.tile.rows;
    const int mine = column < params_.out_columns ? rows - me_.thread % 4 * 2 : 0;
    const float2 terms = bias<Ending>();
    const uint32_t mask = padding_mask<Ending>();
    uint16_t* at = out_row(me_.thread % 4 * 2) + column;
    BS_UNROLL
    for (int j = 0; j < C::kMostRows / 8; ++j, at += 8 * params_.out_stride) {
      if (8 * j >= rows) break;
      const uint2 pairs = finish<Ending>(sums, j, terms, mask);
      if constexpr (Ending::kIsGated) {
        store_if(8 * j < mine, at, static_cast<uint16_t>(pairs.x));
        store_if(8 * j + 1 < mine, at + params_.out_stride, static_cast<uint16_t>(pairs.x >> 16));
      } else {
        store_if(8 * j < mine, at, pairs.x);
        store_if(8 * j + 1 < mine, at + params_.out_stride, pairs.y);
      }
    }
  }

  // With a gate, staged rows have 64 bytes, so two of them make one row of a shared tile.
  template <bool kIsGated>
  static __device__ int staged_offset(int row, int byte) {
    if (!kIsGated) return shared_tile::byte_offset(row, byte);
    return row * 64 + (byte ^ row / 2 % 4 * 16);
  }

  template <class Ending>
  __device__ void store_staged(ExpertStorage<C>& shared, int& turn,
                               const typename C::Sums& sums) const {
    constexpr int kLanes = Ending::kIsGated ? 4 : 8;  // that store one row
    constexpr int kPassRows = kWarpgroupThreads / kLanes;
    const int column = (slab() * kLanes + me_.thread % kLanes) * 8;
    const int rows = slot_.work.tile.rows;
    const int mine = column < params_.out_columns ? rows - me_.thread / kLanes : 0;
    const float2 terms = bias<Ending>();
    const uint32_t mask = padding_mask<Ending>();
    uint16_t* at = out_row(me_.thread / kLanes) + column;
    BS_UNROLL
    for (int first = 0; first < C::kMostRows; first += C::kStagedRows) {
      if (first >= rows) break;
      uint8_t* buffer = shared.staging[me_.warpgroup][turn];
      turn ^= 1;
      uint32_t matrices[4] = {};
      BS_UNROLL
      for (int j = 0; j < smaller(4, (C::kMostRows - first) / 8); ++j) {
        const uint2 pairs = finish<Ending>(sums, first / 8 + j, terms, mask);
        matrices[j] = pairs.x;
        BS_UNROLL
        for (int t = 0; t < (Ending::kIsGated ? 0 : 2); ++t) {
          const int offset = staged_offset<false>(me_.thread % 4 * 2 + t, me_.thread / 4 * 4);
          *reinterpret_cast<uint32_t*>(buffer + j * shared_tile::kAlignment + offset) =
              t == 0 ? pairs.x : pairs.y;
        }
      }
      if constexpr (Ending::kIsGated) {
        store_matrices_transposed(
            buffer + staged_offset<true>(lane_index(), me_.thread / kWarpThreads * 16), matrices);
      }
      named_barrier(1 + me_.warpgroup, kWarpgroupThreads);
      const uint8_t* staged =
          buffer + staged_offset<Ending::kIsGated>(me_.thread / kLanes, me_.thread % kLanes * 16);
      BS_UNROLL
      for (int row = 0; row < C::kStagedRows;
           row += kPassRows, at += kPassRows * params_.out_stride)
        store_if(first + row < mine, at, reinterpret_cast<const uint4*>(staged)[row * kLanes]);
    }
  }

  const ExpertParams& params_;
  const ExpertSlot<C>& slot_;
  Consumer me_;
  int slab_;
  uint32_t bias_bits_[2] = {};
  float2 factors_ = {};
};

}  // namespace blockscale::gpu::sm90
