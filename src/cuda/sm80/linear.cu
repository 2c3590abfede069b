// bfloat16 x times FP4 weights with mma.sync: for GPUs other than Hopper, and for unpacked weights.
//
// Tile: one slab of 64 weight rows x kTokens tokens, by four warps that each own 16 of the rows.
// A step covers 128 columns. While one step is multiplied, the next one's x and weights are on
// their way to registers; x then passes through shared memory. K is never split, so a token's sums
// do not depend on the batch.
#include "cuda/common/pairs.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/runtime/launch.h"
#include "cuda/sm80/linear.h"

namespace blockscale::gpu::sm80 {
namespace {

constexpr int kThreads = slab::kThreads;
constexpr int kStepUnits = 4;
constexpr int kStepK = kStepUnits * slab::kUnitK;
constexpr int kStepChunks = kStepK / 8;  // of 16 bytes of x

// A weight source fetches this thread's share of a unit, or zeros beyond the edges, and decodes
// either half of it to an A operand.
template <Format kFormat>
struct PackedSource {
  using Codec = slab::Codec<kFormat>;
  struct Share {
    uint2 codes;
    typename Codec::ScaleWord scales;
  };

  const slab::Unit<kFormat>* units;
  int64_t units_per_slab;
  const slab::Footer* footer;
  bool is_wide = false;

  __device__ void open() { is_wide = kFormat == Format::kMxfp4 && footer->is_wide != 0; }
  __device__ float decode_factor() const { return slab::decode_factor(is_wide); }

  __device__ Share fetch(int64_t slab, int64_t index) const {
    if (index >= units_per_slab) return {};
    const auto& unit = units[slab * units_per_slab + index];
    return {reinterpret_cast<const uint2*>(unit.codes)[threadIdx.x], unit.scales[threadIdx.x / 4]};
  }

  __device__ void decode(const Share& share, int half, uint32_t (&a)[4]) const {
    decode_word(half == 0 ? share.codes.x : share.codes.y, Codec::multipliers(share.scales, half),
                is_wide, a);
  }
};

struct PlainSource {
  struct Share {
    uint8_t codes[2][4];
    uint8_t scales[2][2];
  };

  QuantizedView weight;

  __device__ void open() {}
  __device__ float decode_factor() const { return 1; }

  __device__ Share fetch(int64_t slab, int64_t index) const {
    Share share{};
    BS_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4;
      const int reg = i % 4;
      const auto [row, column] = slab::locate(slab, index, threadIdx.x, half, reg);
      if (row >= weight.rows || column >= weight.columns) continue;
      share.codes[half][reg] = code_byte(weight, row, column / 2);
      if (reg < 2)
        share.scales[half][reg] = scale_byte(weight, row, block_of(weight.format, column));
    }
    return share;
  }

  __device__ void decode(const Share& share, int half, uint32_t (&a)[4]) const {
    BS_UNROLL
    for (int reg = 0; reg < 4; ++reg) {
      const float scale = block_scale_to_float(weight.format, share.scales[half][reg % 2]);
      const uint32_t pair = slab::byte_to_pair(share.codes[half][reg]);
      a[reg] = bf16_pair(bits_float(pair << 16) * 0x1p126F * scale,
                         bits_float(pair & 0xFFFF0000) * 0x1p126F * scale);
    }
  }
};

template <class Source, int kTokens>
struct Step {
  static constexpr int kChunks = kTokens * kStepChunks / kThreads;
  static __device__ int token(int i) { return (i * kThreads + threadIdx.x) / kStepChunks; }
  static __device__ int chunk() { return threadIdx.x % kStepChunks; }

  uint4 x[kChunks];
  typename Source::Share weights[kStepUnits];
};

template <class Source, int kTokens>
__device__ __forceinline__ void fetch_step(const MatrixView& x, const Source& source, int64_t slab,
                                           int64_t first_token, int64_t index,
                                           Step<Source, kTokens>& step) {
  BS_UNROLL
  for (int i = 0; i < step.kChunks; ++i) {
    const int64_t token = first_token + step.token(i);
    const int64_t column = index * kStepK + step.chunk() * 8;
    const auto* values = static_cast<const uint16_t*>(x.data) + token * x.row_stride + column;
    step.x[i] =
        token < x.rows && column < x.columns ? *reinterpret_cast<const uint4*>(values) : uint4{};
  }
  BS_UNROLL
  for (int u = 0; u < kStepUnits; ++u) step.weights[u] = source.fetch(slab, index * kStepUnits + u);
}

// Each step's sums start from zero, because tensor cores truncate what they add to.
template <class Source, int kTokens>
__device__ __forceinline__ void multiply_step(const Source& source,
                                              const Step<Source, kTokens>& step,
                                              const uint4 (&x)[kTokens][kStepChunks + 1],
                                              float (&sums)[kTokens / 8][4]) {
  uint32_t a[kStepUnits][2][4];
  BS_UNROLL
  for (int i = 0; i < kStepUnits * 2; ++i)
    source.decode(step.weights[i / 2], i % 2, a[i / 2][i % 2]);
  const unsigned lane = threadIdx.x % 32;
  BS_UNROLL
  for (int j = 0; j < kTokens / 8; ++j) {
    float part[4] = {};
    BS_UNROLL
    for (int u = 0; u < kStepUnits; ++u) {
      uint32_t b[4];
      load_matrices(b, &x[j * 8 + lane % 8][u * 4 + lane / 8]);
      mma_bf16(part, a[u][0], b[0], b[1]);
      mma_bf16(part, a[u][1], b[2], b[3]);
    }
    BS_UNROLL
    for (int i = 0; i < 4; ++i) sums[j][i] += part[i];
  }
}

template <int kGroups>
__device__ __forceinline__ void store_sums(const Epilogue& epilogue, int64_t slab,
                                           int64_t first_token, float decode_factor,
                                           const float (&sums)[kGroups][4]) {
  BS_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int64_t row = slab::locate(slab, 0, threadIdx.x, 0, r).row;
    if (row >= epilogue.out.columns) continue;
    const RowTerms terms = row_terms(epilogue, fetch_row_terms(epilogue, row), decode_factor);
    BS_UNROLL
    for (int i = 0; i < kGroups * 2; ++i) {
      const int64_t token = first_token + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (token >= epilogue.out.rows) continue;
      const float sum = sums[i / 2][r * 2 + i % 2] * load(epilogue.token_scales, token);
      store(epilogue.out, token, row, finish(sum, terms));
    }
  }
}

template <class Source, int kTokens>
__global__ void __launch_bounds__(kThreads)
    portable_gemm_kernel(const MatrixView x, Source source, const Epilogue epilogue) {
  __shared__ uint4 shared_x[kTokens][kStepChunks + 1];  // the 1 spreads tokens over the banks
  wait_for_prior_kernel();
  source.open();
  const int64_t slabs = ceil_div(epilogue.out.columns, slab::kRows);
  for (int64_t tile = blockIdx.x; tile < slabs * ceil_div(x.rows, kTokens); tile += gridDim.x) {
    const int64_t slab = tile % slabs;
    const int64_t first_token = tile / slabs * kTokens;
    float sums[kTokens / 8][4] = {};
    Step<Source, kTokens> next;
    fetch_step(x, source, slab, first_token, 0, next);
    for (int64_t index = 0; index * kStepK < x.columns; ++index) {
      const Step<Source, kTokens> step = next;
      __syncthreads();
      BS_UNROLL
      for (int i = 0; i < step.kChunks; ++i) shared_x[step.token(i)][step.chunk()] = step.x[i];
      __syncthreads();
      fetch_step(x, source, slab, first_token, index + 1, next);
      multiply_step(source, step, shared_x, sums);
    }
    store_sums(epilogue, slab, first_token, source.decode_factor(), sums);
  }
}

template <class Source>
void launch_gemm(const Stream& stream, const MatrixView& x, const Source& source,
                 const Epilogue& epilogue, int max_blocks) {
  const int tokens = x.rows <= 16 ? 16 : 64;
  const int64_t tiles = ceil_div(epilogue.out.columns, slab::kRows) * ceil_div(x.rows, tokens);
  const int64_t blocks = smaller<int64_t>(tiles, max_blocks > 0 ? max_blocks : 1 << 20);
  launch(stream, tokens == 16 ? portable_gemm_kernel<Source, 16> : portable_gemm_kernel<Source, 64>,
         {dim3(static_cast<unsigned>(blocks)), kThreads}, x, source, epilogue);
}

template <Format kFormat>
PackedSource<kFormat> packed_source(const PackedView& weight) {
  return {reinterpret_cast<const slab::Unit<kFormat>*>(weight.bytes),
          slab::Layout(kFormat, weight.rows, weight.columns).units, slab::footer(weight)};
}

}  // namespace

void linear(const Stream& stream, const MatrixView& x, const PackedView& weight,
            const Epilogue& epilogue, int max_blocks) {
  if (weight.format == Format::kNvfp4) {
    launch_gemm(stream, x, packed_source<Format::kNvfp4>(weight), epilogue, max_blocks);
  } else {
    launch_gemm(stream, x, packed_source<Format::kMxfp4>(weight), epilogue, max_blocks);
  }
}

void linear(const Stream& stream, const MatrixView& x, const QuantizedView& weight,
            const Epilogue& epilogue, int max_blocks) {
  launch_gemm(stream, x, PlainSource{weight}, epilogue, max_blocks);
}

}  // namespace blockscale::gpu::sm80
