// prenorm_linear on mma.sync. Memory bounds it.
//
// A block takes 64 tokens, 24 rows of the weight and one part of K, whose steps its warps take in
// turn. A thread loads 8 neighbouring columns of both operands: the order of a sum's terms is free.
// The weight is split into two bfloat16, and the squares are the diagonal of x times itself.
#include "core/gemm/prenorm.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/device/pairs.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kWarps = 12;
constexpr int kBands = 4;   // of 16 tokens
constexpr int kBlocks = 3;  // of 8 weight rows
constexpr int kRows = 8 * kBlocks;

struct Sums {
  float products[kBlocks][4];
  float squares[2][4];  // for each half of the band
};

// Zeros beyond the matrix.
__device__ uint4 load_run(const MatrixView& view, int size, int row, int column, int end) {
  if (row >= view.rows || column >= end) return {};
  return *reinterpret_cast<const uint4*>(static_cast<const char*>(view.data) +
                                         (row * view.row_stride + column) * size);
}

__device__ __forceinline__ void multiply_step(const PrenormArguments& arguments, int first_token,
                                              int column, int end, Sums (&sums)[kBands]) {
  const int within = threadIdx.x % 32 / 4;
  uint4 x[kBands][2];
  uint4 floats[kBlocks][2];
  BS_UNROLL
  for (int i = 0; i < 2 * kBands; ++i)
    x[i / 2][i % 2] = load_run(arguments.x, 2, first_token + 8 * i + within, column, end);
  BS_UNROLL
  for (int i = 0; i < 2 * kBlocks; ++i) {
    floats[i / 2][i % 2] = load_run(arguments.weight, 4, blockIdx.z * kRows + i / 2 * 8 + within,
                                    column + i % 2 * 4, end);
  }
  BS_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint32_t high[kBlocks][2];
    uint32_t low[kBlocks][2];
    BS_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const uint4 four = floats[i / 2][half];
      const uint32_t first = i % 2 == 0 ? four.x : four.z;
      const uint32_t second = i % 2 == 0 ? four.y : four.w;
      const uint32_t pair = bf16_pair(bits_float(first), bits_float(second));
      high[i / 2][i % 2] = pair;
      low[i / 2][i % 2] = bf16_pair(bits_float(first) - bits_float(pair << 16),
                                    bits_float(second) - bits_float(pair & 0xFFFF0000));
    }
    BS_UNROLL
    for (int s = 0; s < kBands; ++s) {
      if (first_token + 16 * s >= arguments.x.rows) break;
      const uint4 top = x[s][0];
      const uint4 bottom = x[s][1];
      const uint32_t a[4] = {half == 0 ? top.x : top.z, half == 0 ? bottom.x : bottom.z,
                             half == 0 ? top.y : top.w, half == 0 ? bottom.y : bottom.w};
      BS_UNROLL
      for (int b = 0; b < kBlocks; ++b) mma_bf16(sums[s].products[b], a, high[b][0], high[b][1]);
      mma_bf16(sums[s].squares[0], a, a[0], a[2]);
      mma_bf16(sums[s].squares[1], a, a[1], a[3]);
      BS_UNROLL
      for (int b = 0; b < kBlocks; ++b) mma_bf16(sums[s].products[b], a, low[b][0], low[b][1]);
    }
  }
}

// Adds up the warps' sums of one band, in a fixed order.
__device__ __forceinline__ void store_band(const PrenormArguments& arguments, int first_token,
                                           const Sums& sums) {
  __shared__ float parts[kWarps][16][kRows + 1];
  const int within = threadIdx.x % 32 / 4;
  const int quarter = threadIdx.x % 4;
  BS_UNROLL
  for (int half = 0; half < 2; ++half) {
    float* token = parts[threadIdx.x / 32][8 * half + within];
    BS_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i)
      token[i / 2 * 8 + 2 * quarter + i % 2] = sums.products[i / 2][2 * half + i % 2];
    if (quarter == within / 2)
      token[kRows] =
          within % 2 == 0 ? sums.squares[half][2 * half] : sums.squares[half][2 * half + 1];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 16 * (kRows + 1); i += kWarps * 32) {
    const int token = i / (kRows + 1);
    const int place = i % (kRows + 1);
    if (first_token + token >= arguments.x.rows) break;
    float sum = 0;
    BS_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) sum += parts[warp][token][place];
    const int64_t index = blockIdx.y * arguments.x.rows + first_token + token;
    const int row = blockIdx.z * kRows + place;
    if (place < kRows && row < arguments.weight.rows)
      arguments.products[index * arguments.weight.rows + row] = sum;
    if (place == kRows && blockIdx.z == 0) arguments.squares[index] = sum;
  }
  __syncthreads();
}

__device__ __forceinline__ void prefetch_weight(const MatrixView& weight, int first, int end) {
  constexpr int kLanes = kWarps * 32 / kRows;
  const int64_t row = blockIdx.z * kRows + threadIdx.x / kLanes;
  if (row >= weight.rows) return;
#pragma unroll 1
  for (int column = first + threadIdx.x % kLanes * 32; column < end; column += kLanes * 32)
    prefetch_to_l2(static_cast<const float*>(weight.data) + row * weight.row_stride + column);
}

__global__ void __launch_bounds__(kWarps * 32, 1)
    prenorm_kernel(const PrenormArguments arguments, int64_t part) {
  const int first_token = blockIdx.x * 16 * kBands;
  const auto first = static_cast<int>(smaller(blockIdx.y * part, arguments.x.columns));
  const auto end = static_cast<int>(smaller(first + part, arguments.x.columns));
  Sums sums[kBands] = {};
  if (gridDim.x == 1) prefetch_weight(arguments.weight, first, end);
  begin_kernel();
#pragma unroll 1
  for (int step = first + threadIdx.x / 32 * kPrenormStep; step < end;
       step += kWarps * kPrenormStep)
    multiply_step(arguments, first_token, step + threadIdx.x % 4 * 8, end, sums);
  BS_UNROLL
  for (int s = 0; s < kBands; ++s) {
    if (first_token + 16 * s < arguments.x.rows)
      store_band(arguments, first_token + 16 * s, sums[s]);
  }
}

}  // namespace

void run(const Target& target, const PrenormArguments& arguments) {
  const dim3 blocks(ceil_div(arguments.x.rows, 16 * kBands), arguments.splits,
                    ceil_div(arguments.weight.rows, kRows));
  launch(Stream(target.context), prenorm_kernel,
         {.blocks = blocks, .threads = kWarps * 32, .needs_l1 = true}, arguments,
         part_columns(arguments));
}

}  // namespace blockscale::gpu
