// The largest FP8 tile, with the expert layer's combine in its epilogue.
//
// A warp stages the shared expert's results as bfloat16, and then replaces them there by its 32
// tokens' whole sums. The product's registers are free by then, and hold the routed rows in flight.
// Memory bounds that part. Starting half of the blocks late, or prefetching the rows, gains
// nothing.
#include "core/moe/combining.h"
#include "cuda/gemm/sm90/kernel.cuh"

namespace blockscale::gpu::sm90 {
namespace {

using C = Config<plan::Pairing::kFp8Fp8, kCombiningTile>;
static_assert(C::kHasTokenSlabs && C::kRowBlocks == 1 && C::kSlabs * 16 == kWarpThreads);

constexpr int kSlots = RoutedTerms::kMostSlots;
constexpr int kColumns = 8;  // of a lane
constexpr int kTokenLanes = C::kRows / kColumns;
constexpr int kPassTokens = kWarpThreads / kTokenLanes;
constexpr int kPasses = 4;  // whose loads are in flight together

__device__ __forceinline__ void add_weighted(float weight, uint4 eight, float (&sums)[kColumns]) {
  const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
  BS_UNROLL
  for (int c = 0; c < kColumns; ++c) {
    const uint32_t bits = c % 2 == 0 ? pairs[c / 2] << 16 : pairs[c / 2] & 0xFFFF0000;
    sums[c] = fmaf(weight, bits_float(bits), sums[c]);
  }
}

class Combiner {
 public:
  __device__ Combiner(const RoutedTerms& terms, SharedStorage<C>& shared, int warp)
      : terms_(terms), shared_(shared), warp_(warp) {}

  // A lane reads the slots of one token.
  __device__ __forceinline__ void before_staging(const Work& work) {
    const int number = work.token + smaller(own_token(), work.tokens - 1);
    BS_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const int last = smaller(slot, slots() - 1);
      rows_[slot] = terms_.places[number * slots() + last].row;
      weights_[slot] = load_bits(terms_.weights, number, last);
    }
  }

  __device__ __forceinline__ void after_staging(const Work& work) {
    BS_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot >= slots() || own_token() >= work.tokens) rows_[slot] = -1;
      const float weight = terms_.scale * element_to_float(terms_.weights.dtype, weights_[slot]);
      // Adding -0 changes no sum, not even its sign.
      weights_[slot] = float_bits(rows_[slot] < 0 ? -0.0F : weight);
    }
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < kWarpThreads; first += kPasses * kPassTokens)
      add_tokens(first + lane_index() / kTokenLanes, work.row);
  }

 private:
  __device__ int slots() const { return static_cast<int>(terms_.weights.columns); }

  __device__ int own_token() const {
    return first_token_of<C>(warp_, lane_index() / 16) + lane_index() % 16;
  }

  __device__ const uint16_t* source(uint32_t row, int column) const {
    const auto stride = static_cast<uint32_t>(terms_.results.row_stride);
    return static_cast<const uint16_t*>(terms_.results.data) + column + uint64_t{row} * stride;
  }

  // `first` is the lane that has read the slots of this lane's first token.
  __device__ __forceinline__ void add_tokens(int first, int first_column) const {
    const int column = lane_index() % kTokenLanes * kColumns;
    const bool exists = first_column + column < terms_.results.columns;
    const uint64_t policy = l2_policy(Eviction::kFirst);
    uint4 parts[kPasses][kSlots];
    BS_UNROLL
    for (int i = 0; i < kPasses * kSlots; ++i) {
      const int row = __shfl_sync(~0U, rows_[i % kSlots], first + i / kSlots * kPassTokens);
      parts[i / kSlots][i % kSlots] =
          stream_or_zero(exists && row >= 0, source(row, first_column + column), policy);
    }
    BS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = first + pass * kPassTokens;
      float sums[kColumns] = {};
      BS_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (slot >= slots()) break;
        add_weighted(bits_float(__shfl_sync(~0U, weights_[slot], token)), parts[pass][slot], sums);
      }
      const int box = token / 16 * (C::kWarpBoxes / C::kSlabs) + column / shared_tile::kColumns;
      auto& staged = *reinterpret_cast<uint4*>(
          shared_.staging[warp_][box] +
          shared_tile::byte_offset(token % 16, column % shared_tile::kColumns * 2));
      add_weighted(1, staged, sums);
      staged = {bf16_pair(sums[0], sums[1]), bf16_pair(sums[2], sums[3]),
                bf16_pair(sums[4], sums[5]), bf16_pair(sums[6], sums[7])};
    }
  }

  const RoutedTerms& terms_;
  SharedStorage<C>& shared_;
  int warp_;
  int rows_[kSlots];
  uint32_t weights_[kSlots];
};

__global__ void __maxnreg__(C::kRegisters)
    combining_gemm_kernel(const __grid_constant__ GemmParams params,
                          const __grid_constant__ RoutedTerms terms) {
  run_block<C>(params,
               [&](SharedStorage<C>& shared, int warp) { return Combiner(terms, shared, warp); });
}

}  // namespace

Kernel combining_kernel() {
  return {reinterpret_cast<const void*>(combining_gemm_kernel), C::kThreads,
          sizeof(SharedStorage<C>)};
}

}  // namespace blockscale::gpu::sm90
