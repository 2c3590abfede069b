// The FP4 quantizers. A thread takes a chunk of 16 values; two neighbours share an MXFP4 block.
#include "cuda/backend.h"
#include "cuda/common/elementwise.cuh"
#include "cuda/runtime/scratch.h"

namespace blockscale::gpu {
namespace {

constexpr int kChunk = 16;
constexpr int kMaxPartials = 1024;

__device__ __forceinline__ uint32_t chunk_amax(const MatrixView& x, int64_t row, int64_t chunk) {
  float values[kChunk];
  load_values(x, row, chunk * kChunk, values);
  uint32_t amax = 0;
  BS_UNROLL
  for (const float value : values) amax = larger(amax, finite_magnitude_bits(value));
  return amax;
}

__device__ __forceinline__ void quantize_chunk(const QuantizeProblem& problem, int64_t row,
                                               int64_t chunk, float global_scale) {
  float values[kChunk];
  load_values(problem.x, row, chunk * kChunk, values);
  uint32_t amax = 0;
  BS_UNROLL
  for (const float value : values) amax = larger(amax, magnitude_bits(value));
  const bool is_shared = problem.out.format == Format::kMxfp4;
  if (is_shared) amax = larger(amax, __shfl_xor_sync(3U << (threadIdx.x & 30), amax, 1));
  const BlockScale scale = block_scale(problem.rule, amax, global_scale);
  scale_byte(problem.out, row, is_shared ? chunk / 2 : chunk) = scale.byte;

  const uint64_t codes = encode_eight(values, scale) | uint64_t{encode_eight(values + 8, scale)}
                                                           << 32;
  uint8_t* out = &code_byte(problem.out, row, chunk * kChunk / 2);
  if (is_aligned(out, 8)) {
    *reinterpret_cast<uint64_t*>(out) = codes;
  } else {
    for (int i = 0; i < 8; ++i) out[i] = static_cast<uint8_t>(codes >> 8 * i);
  }
}

// For rules under which a block needs nothing from the others.
__global__ void __launch_bounds__(kFlatThreads) quantize_blocks(const QuantizeProblem problem) {
  begin_kernel();
  for_each_item(problem.x.rows, problem.x.columns / kChunk, [&](int64_t row, int64_t chunk) {
    quantize_chunk(problem, row, chunk, load(problem.out.global_scale, row));
  });
}

__global__ void __launch_bounds__(kFlatThreads) quantize_rows(const QuantizeProblem problem) {
  begin_kernel();
  const int64_t chunks = problem.x.columns / kChunk;
  for (int64_t row = blockIdx.x; row < problem.x.rows; row += gridDim.x) {
    uint32_t amax = 0;
    for (int64_t chunk = threadIdx.x; chunk < chunks; chunk += kFlatThreads) {
      amax = larger(amax, chunk_amax(problem.x, row, chunk));
    }
    const float global_scale = nvfp4_global_scale(block_max(amax), problem.divisor);
    const auto& scales = problem.out.global_scale;
    if (threadIdx.x == 0) scales.data[row * scales.stride] = global_scale;
    for (int64_t chunk = threadIdx.x; chunk < chunks; chunk += kFlatThreads) {
      quantize_chunk(problem, row, chunk, global_scale);
    }
  }
}

__global__ void __launch_bounds__(kFlatThreads) find_amax(const MatrixView x, uint32_t* partials) {
  begin_kernel();
  uint32_t amax = 0;
  for_each_item(x.rows, x.columns / kChunk, [&](int64_t row, int64_t chunk) {
    amax = larger(amax, chunk_amax(x, row, chunk));
  });
  amax = block_max(amax);
  if (threadIdx.x == 0) partials[blockIdx.x] = amax;
}

// Runs on the grid that find_amax ran on.
__global__ void __launch_bounds__(kFlatThreads)
    quantize_tensor(const QuantizeProblem problem, const uint32_t* partials) {
  begin_kernel();
  uint32_t amax = 0;
  for (unsigned i = threadIdx.x; i < gridDim.x; i += kFlatThreads) amax = larger(amax, partials[i]);
  const float global_scale = nvfp4_global_scale(block_max(amax), problem.divisor);
  if (blockIdx.x == 0 && threadIdx.x == 0) *problem.out.global_scale.data = global_scale;
  for_each_item(problem.x.rows, problem.x.columns / kChunk, [&](int64_t row, int64_t chunk) {
    quantize_chunk(problem, row, chunk, global_scale);
  });
}

}  // namespace

void quantize(const Context& context, const QuantizeProblem& problem) {
  const Stream stream(context);
  const int64_t chunks = problem.x.rows * (problem.x.columns / kChunk);
  if (problem.rule == QuantizerRule::kNvfp4Tensor) {
    const Grid grid = flat_grid(chunks, kMaxPartials);
    const Scratch partials(context, stream, grid.blocks.x * sizeof(uint32_t));
    launch(stream, find_amax, grid, problem.x, partials.as<uint32_t>());
    launch(stream, quantize_tensor, grid, problem, partials.as<uint32_t>());
  } else if (problem.rule == QuantizerRule::kNvfp4Row) {
    launch(stream, quantize_rows, flat_grid(problem.x.rows * kFlatThreads), problem);
  } else {
    launch(stream, quantize_blocks, flat_grid(chunks), problem);
  }
}

}  // namespace blockscale::gpu
