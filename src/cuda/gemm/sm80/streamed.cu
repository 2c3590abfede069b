// The portable GEMM that streams weights through registers, on mma.sync. Memory bounds it up to
// about 16 tokens.
//
// Tile: 32 weight rows x 8, 16 or 32 tokens. Eight warps take K's steps of two pieces in turns, and
// add up their sums in a fixed order, so a token's sums are the same in every tile. A piece's
// registers are refilled as soon as it has been multiplied.
#include "cuda/gemm/sm80/streamed.h"
#include "cuda/gemm/sm80/streamed_operands.cuh"
#include "cuda/gemm/tile_walk.cuh"
#include "cuda/runtime/launch.h"
#include "cuda/runtime/tensor_map.h"

namespace blockscale::gpu::sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kRows = 16 * kBands;
constexpr int kMostOctets = 4;

template <int kOctets>
using Sums = float[kBands][kOctets][4];

// A warp's sums stay in shared memory, which leaves the registers to the loads.
template <int kOctets>
using SharedSums = float4[kOctets][kBands][32];

// Calls visit(the sum, its row among the lane's, its token's octet, which of the lane's two in
// that).
template <int kOctets, class Visit>
__device__ __forceinline__ void for_each_sum(SharedSums<kOctets>& sums, Visit visit) {
  BS_UNROLL
  for (int n = 0; n < kBands * kOctets; ++n) {
    float4 four = sums[n / kBands][n % kBands][threadIdx.x % 32];
    const int row = 2 * (n % kBands);
    visit(four.x, row, n / kBands, 0), visit(four.y, row, n / kBands, 1);
    visit(four.z, row + 1, n / kBands, 0), visit(four.w, row + 1, n / kBands, 1);
    sums[n / kBands][n % kBands][threadIdx.x % 32] = four;
  }
}

// Each step starts from zero, because tensor cores truncate what they add to.
template <class Rows, class Tokens, int kOctets>
__device__ __forceinline__ void add_step(const Rows& weights, const Tokens& x,
                                         const Sums<kOctets>& part, SharedSums<kOctets>& sums) {
  float rows[2 * kBands];
  float tokens[2 * kOctets];
  BS_UNROLL
  for (int i = 0; i < 2 * kBands; ++i) {
    rows[i] = 1;
    if constexpr (Rows::kHasScales) rows[i] = __shfl_sync(~0U, weights.scales.value(), i, 4);
  }
  BS_UNROLL
  for (int n = 0; n < 2 * kOctets; ++n) {
    tokens[n] = 1;
    if constexpr (Tokens::kHasScales)
      tokens[n] = __shfl_sync(~0U, x.scales.value(), n / 2 * 8 + 2 * quarter() + n % 2);
  }
  for_each_sum(sums, [&](float& sum, int i, int j, int t) {
    sum = fmaf(part[i / 2][j][i % 2 * 2 + t] * (Rows::kFactor * Tokens::kFactor),
               tokens[2 * j + t] * rows[i], sum);
  });
}

// Only FP8 has scales, and codes of NaN.
template <class Rows, class Tokens, int kOctets>
__device__ __forceinline__ void spread_nans(const Rows& weights, const Tokens& x,
                                            SharedSums<kOctets>& sums) {
  const auto is_in_quad = [](uint32_t nans, int number) {
    return (__ballot_sync(~0U, (nans & 0x80808080) != 0) >> 4 * number & 15) != 0;
  };
  uint32_t all = 0;
  if constexpr (Rows::kHasScales) {
    BS_UNROLL
    for (const uint32_t nans : weights.nans) all |= nans;
  }
  if constexpr (Tokens::kHasScales) {
    BS_UNROLL
    for (const uint32_t nans : x.nans) all |= nans;
  }
  if (!__any_sync(~0U, (all & 0x80808080) != 0)) return;
  for_each_sum(sums, [&](float& sum, int i, int j, int t) {
    if constexpr (Rows::kHasScales) sum = is_in_quad(weights.nans[i], quad()) ? NAN : sum;
    if constexpr (Tokens::kHasScales) sum = is_in_quad(x.nans[j], 2 * quarter() + t) ? NAN : sum;
  });
}

template <class Rows, class Tokens, int kOctets>
__device__ __forceinline__ void multiply_steps(const StreamedParams& params, const Work& work,
                                               SharedSums<kOctets>& sums) {
  constexpr int kStride = kWarps * 2 * Rows::kPieceK;
  const int first = threadIdx.x / 32 * 2 * Rows::kPieceK;
  Rows weights(params, work, first);
  Tokens x(params, work, first);
  int left = params.columns - first;
  typename Rows::Piece rows[2];
  typename Tokens::Piece tokens[2];
  const auto fetch = [&](int piece) {
    rows[piece] = weights.fetch(piece * Rows::kPieceK, left);
    tokens[piece] = x.fetch(piece * Rows::kPieceK, left);
  };
  const auto for_scales = [&](auto visit) {
    if constexpr (Rows::kHasScales) visit(weights.scales);
    if constexpr (Tokens::kHasScales) visit(x.scales);
  };
  fetch(0);
  fetch(1);
  for_scales([&](LaneScales& scales) { scales.fetch(left > 0); });
  __syncthreads();  // the prior tile's sums have been read
  for_each_sum(sums, [](float& sum, int, int, int) { sum = 0; });
#pragma unroll 1
  while (left > 0) {
    weights.advance(kStride);
    x.advance(kStride);
    left -= kStride;
    Sums<kOctets> part = {};
    BS_UNROLL
    for (int n = 0; n < 2 * Rows::kPieceK / 16; ++n) {
      const int piece = n / (Rows::kPieceK / 16);
      const int step = n % (Rows::kPieceK / 16);
      uint32_t a[kBands][4];
      BS_UNROLL
      for (int band = 0; band < kBands; ++band) weights.decode(rows[piece], band, step, a[band]);
      BS_UNROLL
      for (int j = 0; j < kOctets; ++j) {
        const uint2 b = x.decode(tokens[piece], j, step);
        BS_UNROLL
        for (int band = 0; band < kBands; ++band)
          (Tokens::kHasScales ? mma_fp16 : mma_bf16)(part[band][j], a[band], b.x, b.y);
      }
      if (step == Rows::kPieceK / 16 - 1) fetch(piece);
    }
    add_step(weights, x, part, sums);
    for_scales([&](LaneScales& scales) { scales.advance(kStride), scales.fetch(left > 0); });
  }
  spread_nans(weights, x, sums);
}

// In the end a thread takes one sum of each octet.
template <class Rows, class Tokens, int kOctets>
__device__ __forceinline__ void run_tile(const StreamedParams& params, const Work& work) {
  __shared__ SharedSums<kOctets> parts[kWarps];
  static_assert(kWarps * 32 == kRows * 8);
  const Epilogue epilogue = of_group(params.epilogue, work.group);
  const int rows = static_cast<int>(epilogue.out.columns);
  const int thread = static_cast<int>(threadIdx.x);
  const int row = work.row + thread / 128 * 16 + Rows::row_in_band(thread / 16 % 8, thread / 2 % 2);
  const RawRowTerms raw = fetch_row_terms(epilogue, smaller(row, rows - 1));
  multiply_steps<Rows, Tokens, kOctets>(params, work, parts[thread / 32]);
  __syncthreads();
  const RowTerms terms = row_terms(params.epilogue, raw);
#pragma unroll 1
  for (int token = thread / 4 % 4 * 2 + thread % 2; token < work.tokens && row < rows; token += 8) {
    float sum = 0;
    BS_UNROLL
    for (const auto& part : parts) sum += reinterpret_cast<const float*>(part[token / 8])[thread];
    sum *= load(epilogue.token_scales, work.token + token);
    store(epilogue.out, work.token + token, row, finish(sum, terms));
  }
}

template <class Rows, int kOctets>
constexpr int kBlocksPerSm = kOctets == kMostOctets                            ? 1
                             : std::is_same_v<Rows, PackedRows>&& kOctets == 1 ? 3
                                                                               : 2;

template <class Rows, class Tokens, int kOctets>
__global__ void __launch_bounds__(kWarps * 32, kBlocksPerSm<Rows, kOctets>)
    streamed_gemm_kernel(const __grid_constant__ StreamedParams params) {
  // The prior kernel may yet write these weights, which the L2 would see and a register would not.
  constexpr int kStepK = 2 * Rows::kPieceK;
#pragma unroll 1
  for (int column = (threadIdx.x / 32 + quarter() * kWarps) * kStepK;
       column < params.prefetch_columns; column += 4 * kWarps * kStepK)
    Rows(params, params.tiling.batched_work(params.groups, blockIdx.x), column).prefetch();
  wait_for_prior_kernel();
  allow_next_kernel();
  TileWalk walk(params.groups, params.tiling);
  walk.touch_index();
  for (int index = blockIdx.x;; index += gridDim.x) {
    const Work work = walk.find(index);
    if (work.tokens == 0) return;
    run_tile<Rows, Tokens, kOctets>(params, work);
  }
}

template <class Rows, class Tokens, int kOctets>
void launch_tiles(const Stream& stream, const Options& options, StreamedParams params) {
  const int64_t rows = params.epilogue.out.columns;
  params.tiling = {kRows, 8 * kOctets, static_cast<int>(ceil_div(rows, kRows)),
                   ceil_div(params.groups.tokens, 8 * kOctets)};
  const int sms = usable_sms(stream, options);
  const int64_t blocks =
      smaller<int64_t>(most_token_tiles(params.groups, 8 * kOctets) * params.tiling.row_tiles,
                       sms < stream.info().sms ? sms : sms * kBlocksPerSm<Rows, kOctets>);
  // A block's first step, or two if it is alone on its SM. More would delay the loads themselves.
  if (params.groups.kind == Grouping::kBatched)
    params.prefetch_columns =
        smaller(params.columns, (blocks <= sms ? 4 : 2) * kWarps * Rows::kPieceK);
  launch(stream, streamed_gemm_kernel<Rows, Tokens, kOctets>,
         {.blocks = dim3(static_cast<unsigned>(blocks)), .threads = kWarps * 32, .needs_l1 = true},
         params);
}

template <int kOctets>
void launch_width(const Stream& stream, const Options& options, const Gemm& gemm) {
  StreamedParams params{.columns = 0,
                        .x_steps = gemm.x_steps,
                        .weight_steps = gemm.weight_steps,
                        .groups = gemm.groups,
                        .tiling = {},
                        .epilogue = gemm.epilogue};
  params.columns = std::visit([](const auto& x) { return static_cast<int>(x.columns); }, gemm.x);
  const auto* fp8_x = std::get_if<Fp8View>(&gemm.x);
  if (fp8_x != nullptr) {
    params.fp8_x = *fp8_x;
  } else {
    params.plain_x = std::get<MatrixView>(gemm.x);
  }
  if (const auto* packed = std::get_if<PackedView>(&gemm.weight)) {
    params.packed_weight = *packed;
    launch_tiles<PackedRows, Fp8Tokens<kOctets, true>, kOctets>(stream, options, params);
  } else if (const auto* plain = std::get_if<MatrixView>(&gemm.weight)) {
    params.plain_weight = *plain;
    launch_tiles<PlainRows, PlainTokens<kOctets, 32>, kOctets>(stream, options, params);
  } else {
    params.fp8_weight = std::get<Fp8View>(gemm.weight);
    fp8_x != nullptr
        ? launch_tiles<Fp8Rows<true>, Fp8Tokens<kOctets, false>, kOctets>(stream, options, params)
        : launch_tiles<Fp8Rows<false>, PlainTokens<kOctets, 64>, kOctets>(stream, options, params);
  }
}

}  // namespace

bool suits_streamed_kernel(const Gemm& gemm) {
  const auto is_ready = [](const auto& view, int64_t count, const Steps& steps) {
    return view.columns > 0 && ByteStack(view, count, steps.data).suits_tma();
  };
  const auto* x = std::get_if<Fp8View>(&gemm.x);
  if (x != nullptr && (x->block_rows != 1 || x->block_columns < 128)) return false;
  if (!std::visit(
          [&](const auto& view) { return is_ready(view, gemm.groups.matrices(), gemm.x_steps); },
          gemm.x))
    return false;
  if (const auto* packed = std::get_if<PackedView>(&gemm.weight))
    return x != nullptr && packed->input_format == InputFormat::kFp8;
  if (const auto* plain = std::get_if<MatrixView>(&gemm.weight))
    return x == nullptr && is_ready(*plain, gemm.groups.count, gemm.weight_steps);
  const auto* fp8 = std::get_if<Fp8View>(&gemm.weight);
  return fp8 != nullptr && fp8->block_columns == 128 &&
         is_ready(*fp8, gemm.groups.count, gemm.weight_steps);
}

void streamed_linear(const Stream& stream, const Options& options, const Gemm& gemm) {
  const Groups& groups = gemm.groups;
  // Random routing gives some groups more than their share.
  const int tokens = groups.kind == Grouping::kBatched
                         ? groups.tokens
                         : smaller(groups.tokens, groups.expected_tokens * 3 / 2);
  if (tokens <= 8) return launch_width<1>(stream, options, gemm);
  if (tokens <= 16) return launch_width<2>(stream, options, gemm);
  launch_width<kMostOctets>(stream, options, gemm);
}

}  // namespace blockscale::gpu::sm80
