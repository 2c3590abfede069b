// The general GEMM, on mma.sync: for the formats, blocks and strides that have no other kernel on
// their GPU. Both sides are widened exactly to bfloat16, and the scales of FP8 blocks are applied
// in float32.
//
// Tile: one slab of 64 weight rows x kTokens tokens, by four warps that each own 16 of the rows.
// A step covers 128 columns. While one step is multiplied, the next one's x and weights are on
// their way to registers; x then passes through shared memory. K is never split, so a token's sums
// do not depend on the batch.
#include "cuda/gemm/sm80/general.h"
#include "cuda/gemm/sm80/sources.cuh"
#include "cuda/gemm/tile_walk.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/runtime/launch.h"

namespace blockscale::gpu::sm80 {
namespace {

constexpr int kThreads = slab::kThreads;
constexpr int kStepUnits = 4;
constexpr int kStepK = kStepUnits * slab::kUnitK;
constexpr int kStepChunks = kStepK / 8;  // of 8 values of x

struct Params {
  MatrixView floats;
  Fp8View fp8;
  bool is_fp8;  // which of those two is x
  int columns;
  Steps x_steps;
  Steps weight_steps;
  Groups groups;
  Tiling tiling;
  Epilogue epilogue;
};

template <int kTokens>
struct SharedStorage {
  uint4 x[kTokens][kStepChunks + 1];  // the 1 spreads tokens over the banks
  float scales[kStepUnits][kTokens];
};

// A thread's share of one step of x.
template <int kTokens>
class InputShare {
 public:
  __device__ void fetch(const Params& params, const Work& work, int first_column) {
    const int column = first_column + chunk() * 8;
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      values_[i] = {};
      if (token(i) >= work.tokens || column >= params.columns) continue;
      const int64_t row = work.token + token(i);
      const int64_t offset = work.group * params.x_steps.data + column;
      if (params.is_fp8) {
        const uint2 codes =
            load_eight_bytes(params.fp8.codes + offset + row * params.fp8.code_row_stride);
        values_[i].x = codes.x, values_[i].y = codes.y;
      } else {
        values_[i] =
            *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(params.floats.data) +
                                            offset + row * params.floats.row_stride);
      }
    }
    fetch_scales(params, work, first_column + threadIdx.x % kStepUnits * slab::kUnitK);
  }

  __device__ void store(const Params& params, SharedStorage<kTokens>& shared) const {
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const uint4 v = values_[i];
      shared.x[token(i)][chunk()] = params.is_fp8
                                        ? uint4{widen_e4m3_pair(v.x, 0), widen_e4m3_pair(v.x, 1),
                                                widen_e4m3_pair(v.y, 0), widen_e4m3_pair(v.y, 1)}
                                        : v;
    }
    BS_UNROLL
    for (int i = 0; i < kScales; ++i) {
      if (scale_token(i) >= kTokens) continue;
      shared.scales[threadIdx.x % kStepUnits][scale_token(i)] =
          params.is_fp8 ? scale_to_float(params.fp8.scale_type, scales_[i]) : 1;
    }
  }

 private:
  static constexpr int kChunks = kTokens * kStepChunks / kThreads;
  static constexpr int kScales = ceil_div(kTokens * kStepUnits, kThreads);
  static __device__ int token(int i) { return (i * kThreads + threadIdx.x) / kStepChunks; }
  static __device__ int chunk() { return threadIdx.x % kStepChunks; }
  static __device__ int scale_token(int i) { return (i * kThreads + threadIdx.x) / kStepUnits; }

  __device__ void fetch_scales(const Params& params, const Work& work, int column) {
    BS_UNROLL
    for (int i = 0; i < kScales; ++i) {
      scales_[i] = 0;
      if (!params.is_fp8 || scale_token(i) >= work.tokens || column >= params.columns) continue;
      const Fp8View x = matrix_at(params.fp8, params.x_steps, work.group);
      scales_[i] = load_scale_bits(x, scale_row_of(x, work.token + scale_token(i)), column);
    }
  }

  uint4 values_[kChunks];
  uint32_t scales_[kScales];
};

// Adds one unit times eight tokens to `part`.
template <class Source, int kTokens>
__device__ __forceinline__ void multiply_unit(const uint32_t (&a)[2][4],
                                              const SharedStorage<kTokens>& shared, int first_token,
                                              int unit, float (&part)[4]) {
  const unsigned lane = threadIdx.x % 32;
  uint32_t b[4];
  if constexpr (Source::kHasQuads) {
    const auto* row = reinterpret_cast<const uint2*>(&shared.x[first_token + lane / 4][unit * 4]);
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint2 quad = row[Source::quad_column(half) / 4];
      b[2 * half] = quad.x, b[2 * half + 1] = quad.y;
    }
  } else {
    load_matrices(b, &shared.x[first_token + lane % 8][unit * 4 + lane / 8]);
  }
  mma_bf16(part, a[0], b[0], b[1]);
  mma_bf16(part, a[1], b[2], b[3]);
}

// Sums start from zero at each scale or step, because tensor cores truncate what they add to.
template <class Source, int kTokens>
__device__ __forceinline__ void multiply_step(const Source& source,
                                              const typename Source::Share (&shares)[kStepUnits],
                                              const SharedStorage<kTokens>& shared, bool x_is_fp8,
                                              float (&sums)[kTokens / 8][4]) {
  uint32_t a[kStepUnits][2][4];
  float row_scales[kStepUnits][2];
  BS_UNROLL
  for (int i = 0; i < kStepUnits * 2; ++i) {
    source.decode(shares[i / 2], i % 2, a[i / 2][i % 2]);
    row_scales[i / 2][i % 2] = 1;
    if constexpr (Source::kHasScales) row_scales[i / 2][i % 2] = source.scale(shares[i / 2], i % 2);
  }
  if (Source::kHasScales || x_is_fp8) {
    BS_UNROLL
    for (int n = 0; n < kTokens / 8 * kStepUnits; ++n) {
      const int j = n / kStepUnits;
      const int u = n % kStepUnits;
      float part[4] = {};
      multiply_unit<Source>(a[u], shared, j * 8, u, part);
      const float* token_scales = &shared.scales[u][j * 8 + threadIdx.x % 4 * 2];
      BS_UNROLL
      for (int i = 0; i < 4; ++i)
        sums[j][i] = fmaf(part[i], token_scales[i % 2] * row_scales[u][i / 2], sums[j][i]);
    }
  } else {
    BS_UNROLL
    for (int j = 0; j < kTokens / 8; ++j) {
      float part[4] = {};
      BS_UNROLL
      for (int u = 0; u < kStepUnits; ++u) multiply_unit<Source>(a[u], shared, j * 8, u, part);
      BS_UNROLL
      for (int i = 0; i < 4; ++i) sums[j][i] += part[i];
    }
  }
}

template <int kOctets>
__device__ __forceinline__ void store_sums(const Epilogue& epilogue, const Work& work, float factor,
                                           const float (&sums)[kOctets][4]) {
  BS_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int64_t row = work.row + slab::locate(0, 0, threadIdx.x, 0, r).row;
    if (row >= epilogue.out.columns) continue;
    const RowTerms terms = row_terms(epilogue, fetch_row_terms(epilogue, row), factor);
    BS_UNROLL
    for (int i = 0; i < kOctets * 2; ++i) {
      const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (token >= work.tokens) continue;
      const float sum =
          sums[i / 2][r * 2 + i % 2] * load(epilogue.token_scales, work.token + token);
      store(epilogue.out, work.token + token, row, finish(sum, terms));
    }
  }
}

template <class Source, int kTokens>
__device__ __forceinline__ void multiply_tile(const Params& params, const Source& source,
                                              const Work& work) {
  __shared__ SharedStorage<kTokens> shared;
  float sums[kTokens / 8][4] = {};
  InputShare<kTokens> x;
  typename Source::Share next[kStepUnits];
  const auto fetch = [&](int column) {
    x.fetch(params, work, column);
    BS_UNROLL
    for (int u = 0; u < kStepUnits; ++u) next[u] = source.fetch(column / slab::kUnitK + u);
  };
  fetch(0);
  for (int column = 0; column < params.columns; column += kStepK) {
    typename Source::Share shares[kStepUnits];
    BS_UNROLL
    for (int u = 0; u < kStepUnits; ++u) shares[u] = next[u];
    __syncthreads();
    x.store(params, shared);
    __syncthreads();
    fetch(column + kStepK);
    multiply_step(source, shares, shared, params.is_fp8, sums);
  }
  store_sums(of_group(params.epilogue, work.group), work, source.factor(), sums);
}

template <class Source, int kTokens>
__global__ void __launch_bounds__(kThreads)
    general_gemm_kernel(const __grid_constant__ Params params, const typename Source::View weight) {
  wait_for_prior_kernel();
  TileWalk walk(params.groups, params.tiling);
  for (int index = blockIdx.x;; index += gridDim.x) {
    const Work work = walk.find(index);
    if (work.tokens == 0) return;
    const Source source(matrix_at(weight, params.weight_steps, work.group), work.row / slab::kRows);
    multiply_tile<Source, kTokens>(params, source, work);
  }
}

template <class Source>
void launch_gemm(const Stream& stream, const Gemm& gemm, int max_blocks) {
  const auto& weight = std::get<typename Source::View>(gemm.weight);
  const auto* fp8 = std::get_if<Fp8View>(&gemm.x);
  const int tokens = gemm.groups.expected_tokens <= 16 ? 16 : 64;
  const Tiling tiling{slab::kRows, tokens, static_cast<int>(ceil_div(weight.rows, slab::kRows)),
                      ceil_div(gemm.groups.tokens, tokens)};
  const Params params{fp8 != nullptr ? MatrixView{} : std::get<MatrixView>(gemm.x),
                      fp8 != nullptr ? *fp8 : Fp8View{},
                      fp8 != nullptr,
                      static_cast<int>(weight.columns),
                      gemm.x_steps,
                      gemm.weight_steps,
                      gemm.groups,
                      tiling,
                      gemm.epilogue};
  const int64_t blocks = smaller<int64_t>(most_token_tiles(gemm.groups, tokens) * tiling.row_tiles,
                                          max_blocks > 0 ? max_blocks : stream.info().sms * 32);
  launch(stream, tokens == 16 ? general_gemm_kernel<Source, 16> : general_gemm_kernel<Source, 64>,
         {.blocks = dim3(static_cast<unsigned>(blocks)), .threads = kThreads, .needs_l1 = true},
         params, weight);
}

}  // namespace

void general_linear(const Stream& stream, const Gemm& gemm, int max_blocks) {
  if (const auto* packed = std::get_if<PackedView>(&gemm.weight)) {
    slab::with_unit_type(
        *packed, [&]<class Unit>() { launch_gemm<PackedSource<Unit>>(stream, gemm, max_blocks); });
  } else if (std::holds_alternative<Fp8View>(gemm.weight)) {
    launch_gemm<Fp8Source>(stream, gemm, max_blocks);
  } else if (std::holds_alternative<MatrixView>(gemm.weight)) {
    launch_gemm<Bf16Source>(stream, gemm, max_blocks);
  } else {
    launch_gemm<Fp4Source>(stream, gemm, max_blocks);
  }
}

}  // namespace blockscale::gpu::sm80
