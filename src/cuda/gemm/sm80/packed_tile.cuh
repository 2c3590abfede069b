// One tile of the portable GEMM for packed FP4 weights and bfloat16 x: its loads and its main loop.
//
// All threads fill a ring of stages with cp.async, which supplies zeros beyond every edge. One
// barrier a stage says both that it has been read and that the next one has landed. A warp
// decodes its rows in registers, 16 at a time, and uses each operand for all of its tokens.
#pragma once

#include <cstddef>

#include "core/gemm/epilogue.h"
#include "core/shared_tile.h"
#include "cuda/device/pairs.cuh"
#include "cuda/ptx/sm80.cuh"
#include "plan/portable_plan.h"

namespace blockscale::gpu::sm80 {

struct PackedParams {
  const char* x = nullptr;  // from the first column that this launch sums
  uint32_t x_row_bytes;
  int64_t x_step;
  const char* units = nullptr;  // likewise
  int64_t slab_bytes;
  const char* footer;
  int64_t weight_step;
  int slabs;
  int columns = 0;
  bool adds = false;  // to a float32 output
  bool stores_bf16_pairs;
  Groups groups;
  Tiling tiling;
  Epilogue epilogue;
};

template <Format kWeightFormat, int kTileIndex>
struct PackedConfig {
  static constexpr plan::PortableTile tile() { return plan::kPortableTiles[kTileIndex]; }

  static constexpr Format kFormat = kWeightFormat;
  static constexpr int kTokens = tile().tokens;
  static constexpr int kRows = tile().rows;
  static constexpr int kSlabs = kRows / slab::kRows;
  static constexpr int kParts = tile().parts;
  static constexpr int kPartUnits = tile().part_units;
  static constexpr int kStageUnits = kParts * kPartUnits;
  static constexpr int kStageK = kStageUnits * slab::kUnitK;
  static constexpr int kWarps = tile().warps();
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kPieces = kWarps / kParts;       // of the tile, each summed by kParts warps
  static constexpr int kBands = tile().warp_rows / 16;  // of a warp
  static constexpr int kOctets = tile().warp_tokens / 8;  // of a warp
  static_assert(larger(kRows, kTokens) <= kThreads, "a thread fetches one row's and token's terms");

  using Unit = slab::Unit<kFormat>;
  using Sums = float[kBands][kOctets][4];
  struct alignas(128) Stage {
    uint8_t x[kTokens * kStageK * 2];
    Unit weights[kSlabs][kStageUnits];
  };

  // x lies in swizzled boxes that are 128 bytes wide.
  static __device__ int x_place(int token, int byte) {
    return byte / shared_tile::kRowBytes * (kTokens * shared_tile::kRowBytes) +
           shared_tile::byte_offset(token, byte % shared_tile::kRowBytes);
  }

  static constexpr int kBlocksPerSm = tile().blocks_per_sm;
  // Ada and consumer Blackwell give a block no more than 99 KiB.
  static constexpr int kRingKib = smaller(224 / kBlocksPerSm, 99) - 2;
  static constexpr int kStages = smaller<int>(kRingKib * 1024 / sizeof(Stage), 5);
  static_assert(kStages >= 3);
};

template <class C>
struct PackedStorage {
  union {
    typename C::Stage stages[C::kStages];
    // For each band of a tile, the sums of the parts that do not own it.
    float4 inbox[C::kParts > 1 ? C::kPieces* C::kBands : 1][larger(C::kParts - 1, 1)][C::kOctets]
                [32];
  };
  RowTerms terms[C::kRows];
  float token_scales[C::kTokens];
};

// A warp's place in the tile.
template <class C>
struct PackedWarp {
  static constexpr int kRowWarps = C::kRows / 16 / C::kBands;

  int lane = threadIdx.x % 32;
  int piece = threadIdx.x / 32 % C::kPieces;
  int part = C::kParts == 1 ? 0 : threadIdx.x / 32 / C::kPieces;
  int row = piece % kRowWarps * C::kBands * 16;
  int token = piece / kRowWarps * C::kOctets * 8;
};

// A thread's share of the copies. Neighbouring threads copy neighbouring 16 bytes.
template <class C>
class StageLoader {
 public:
  __device__ StageLoader(const PackedParams& params, const Work& work)
      : x_(params.x + work.group * params.x_step +
           int64_t{work.token + token()} * params.x_row_bytes + x_byte()),
        x_row_bytes_(params.x_row_bytes),
        tokens_(held(work.tokens - token())),
        columns_left_(params.columns - x_byte() / 2) {
    const int slab = work.row / slab::kRows + threadIdx.x / kSlabThreads;
    weights_ =
        params.units + work.group * params.weight_step + slab * params.slab_bytes + weight_byte_;
    units_left_ = slab < params.slabs ? ceil_div(params.columns, slab::kUnitK) : 0;
  }

  // The prior kernel may yet write these weights, which the L2 would see and a stage would not.
  __device__ void prefetch(int stages) const {
    const int end = bytes_left(stages);
#pragma unroll 1
    for (int byte = 7 * weight_byte_; byte < end; byte += kSlabThreads * 128)
      prefetch_to_l2(weights_ + byte);
  }

  __device__ void load_next(typename C::Stage& stage) {
    uint8_t* weights = reinterpret_cast<uint8_t*>(stage.weights) + weight_place_;
    const int left = bytes_left(1);
    BS_UNROLL
    for (int byte = 0; byte < kSlabBytes; byte += kSlabThreads * 16) {
      if (byte + kSlabThreads * 16 <= kSlabBytes || weight_byte_ < kSlabBytes - byte)
        copy_or_zero(weights + byte, weights_ + byte, byte < left);
    }
    BS_UNROLL
    for (uint32_t later = 0; later < C::kTokens; later += kPassTokens) {
      copy_or_zero(stage.x + x_place_ + later * shared_tile::kRowBytes,
                   x_ + uint64_t{later} * x_row_bytes_,
                   columns_left_ > 0 && static_cast<int>(later) < tokens_);
    }
    commit_copies();
    weights_ += kSlabBytes, units_left_ -= C::kStageUnits;
    x_ += C::kStageK * 2, columns_left_ -= C::kStageK;
  }

 private:
  static constexpr int kSlabThreads = C::kThreads / C::kSlabs;
  static constexpr int kSlabBytes = C::kStageUnits * sizeof(typename C::Unit);
  static constexpr int kTokenThreads = C::kStageK / 8;
  static constexpr int kPassTokens = C::kThreads / kTokenThreads;
  static_assert(C::kTokens % kPassTokens == 0 && kPassTokens % 8 == 0);

  static __device__ int token() { return threadIdx.x / kTokenThreads; }
  static __device__ int x_byte() { return threadIdx.x % kTokenThreads * 16; }

  // From weights_ on, in so many stages.
  __device__ int bytes_left(int stages) const {
    return smaller(units_left_, stages * C::kStageUnits) * int{sizeof(typename C::Unit)} -
           weight_byte_;
  }

  const char* x_;
  uint32_t x_row_bytes_;
  int tokens_;
  int columns_left_;
  const char* weights_;
  int units_left_;
  int weight_byte_ = held(threadIdx.x % kSlabThreads * 16);  // in a slab's part of a stage
  int weight_place_ = held(threadIdx.x / kSlabThreads * kSlabBytes + weight_byte_);
  int x_place_ = held(C::x_place(token(), x_byte()));
};

// A warp's operands for a step of 16 columns.
template <class C>
struct StepOperands {
  uint32_t weights[C::kBands][4];
  uint32_t x[C::kOctets / 2][4];

  __device__ __forceinline__ void multiply(typename C::Sums& sums) const {
    BS_UNROLL
    for (int n = 0; n < C::kBands * C::kOctets; ++n) {
      const int j = n % C::kOctets;
      mma_bf16(sums[n / C::kOctets][j], weights[n / C::kOctets], x[j / 2][j % 2 * 2],
               x[j / 2][j % 2 * 2 + 1]);
    }
  }
};

// Reads a warp's steps of a stage, in their order.
template <bool kIsExtreme, class C>
class StepReader {
 public:
  __device__ __forceinline__ void read(const typename C::Stage& stage, int step,
                                       StepOperands<C>& operands) {
    if (step % 2 == 0) read_unit(reinterpret_cast<const uint8_t*>(&stage.weights[0][step / 2]));
    const uint8_t* x = stage.x + (x_place_ ^ step % 4 * 32) + C::x_place(0, step / 4 * 128);
    BS_UNROLL
    for (int j = 0; j < C::kOctets / 2; ++j)
      load_matrices(operands.x[j], x + 2 * j * shared_tile::kAlignment);
    BS_UNROLL
    for (int band = 0; band < C::kBands; ++band) {
      decode_word(step % 2 == 0 ? codes_[band].x : codes_[band].y,
                  slab::Codec<C::kFormat>::multipliers(scales_[band], step % 2), kIsExtreme,
                  operands.weights[band]);
    }
  }

 private:
  using Unit = typename C::Unit;
  using ScaleWord = typename slab::Codec<C::kFormat>::ScaleWord;
  static_assert(C::kPartUnits == 1 || C::kPartUnits % 2 == 0, "a part's steps flip bits in a box");

  __device__ __forceinline__ void read_unit(const uint8_t* unit) {
    BS_UNROLL
    for (int band = 0; band < C::kBands; ++band) {
      codes_[band] = reinterpret_cast<const uint2*>(unit + code_place_)[band * 32];
      scales_[band] = reinterpret_cast<const ScaleWord*>(unit + scale_place_)[band * 8];
    }
  }

  __device__ int first_unit() const { return me_.part * C::kPartUnits; }
  __device__ int unit_place() const {
    return (me_.row / slab::kRows * C::kStageUnits + first_unit()) * sizeof(Unit);
  }
  __device__ int packed_thread() const { return me_.row % slab::kRows * 2 + me_.lane; }

  PackedWarp<C> me_;
  int x_place_ = held(C::x_place(me_.token + me_.lane / 16 * 8 + me_.lane % 8,
                                 first_unit() * slab::kUnitK * 2 + me_.lane / 8 % 2 * 16));
  int code_place_ = held(unit_place() + packed_thread() * sizeof(uint2));
  int scale_place_ =
      held(unit_place() + offsetof(Unit, scales) + packed_thread() / 4 * sizeof(ScaleWord));
  uint2 codes_[C::kBands];
  uint32_t scales_[C::kBands];
};

template <class C>
__device__ __forceinline__ void start_stages(PackedStorage<C>& shared, StageLoader<C>& loader) {
#pragma unroll 1
  for (auto& stage : shared.stages) loader.load_next(stage);
}

// Each step is read while the one before is multiplied, from one stage to the next too.
template <bool kIsExtreme, class C>
__device__ __forceinline__ void multiply_stages(PackedStorage<C>& shared, StageLoader<C>& loader,
                                                int stages, typename C::Sums& sums) {
  constexpr int kSteps = 2 * C::kPartUnits;
  StepReader<kIsExtreme, C> reader;
  StepOperands<C> operands[2];
  wait_for_copies<C::kStages - 1>();
  __syncthreads();
  reader.read(shared.stages[0], 0, operands[0]);
#pragma unroll 1
  for (int slot = 0; stages > 0; --stages) {
    typename C::Stage& stage = shared.stages[slot];
    BS_UNROLL
    for (int step = 1; step < kSteps; ++step) {
      reader.read(stage, step, operands[step % 2]);
      operands[1 - step % 2].multiply(sums);
    }
    slot = slot + 1 == C::kStages ? 0 : slot + 1;
    wait_for_copies<C::kStages - 2>();
    __syncthreads();
    reader.read(shared.stages[slot], 0, operands[0]);
    loader.load_next(stage);
    operands[1].multiply(sums);
  }
  wait_for_copies<0>();
}

}  // namespace blockscale::gpu::sm80
