// The FP4 quantizers. A thread takes a chunk of 16 values; two neighbours share an MXFP4 block.
#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"
#include "cuda/quantize/rows.h"
#include "cuda/runtime/scratch.h"

namespace blockscale::gpu {
namespace {

constexpr int kMaxPartials = 1024;

template <bool kIdeal>
__device__ __forceinline__ void begin_with_prefetch(const MatrixView& x, const Items& chunks) {
  prefetch_chunk<kIdeal>(x, chunks.row(first_item()),
                         int64_t{chunks.position(first_item())} * kChunk);
  begin_kernel();
}

template <bool kIdeal>
__global__ void __launch_bounds__(kFlatThreads)
    quantize_mxfp4_kernel(const QuantizeProblem problem, const Items chunks) {
  begin_with_prefetch<kIdeal>(problem.x, chunks);
  for_each_item(chunks, [&](int64_t row, int64_t chunk) {
    float values[kChunk];
    load_chunk<kIdeal>(problem.x, row, chunk * kChunk, values);
    const uint32_t amax = lanes_max<2>(chunk_amax(values));
    const BlockScale scale = mxfp4_block_scale(amax, problem.rule == QuantizerRule::kMxfp4Ceil);
    store_fp4(problem.out, row, chunk * kChunk, chunk / 2, values, amax, scale);
  });
}

template <bool kIdeal>
__global__ void __launch_bounds__(kFlatThreads)
    find_amax(const MatrixView x, const Items chunks, uint32_t* partials) {
  begin_with_prefetch<kIdeal>(x, chunks);
  uint32_t amax = 0;
  for_each_item(chunks, [&](int64_t row, int64_t chunk) {
    float values[kChunk];
    load_chunk<kIdeal>(x, row, chunk * kChunk, values);
    amax = larger(amax, finite_chunk_amax(values, chunk_amax(values)));
  });
  amax = block_max(amax);
  if (threadIdx.x == 0) partials[blockIdx.x] = amax;
}

// With `partials`, it runs on the grid that find_amax ran on. Without, the global scale is given.
template <bool kIdeal>
__global__ void __launch_bounds__(kFlatThreads)
    quantize_nvfp4_kernel(const QuantizeProblem problem, const Items chunks,
                          const uint32_t* partials) {
  begin_with_prefetch<kIdeal>(problem.x, chunks);
  float computed = 0;
  if (partials != nullptr) {
    uint32_t amax = 0;
    for (unsigned i = threadIdx.x; i < gridDim.x; i += kFlatThreads)
      amax = larger(amax, partials[i]);
    computed = nvfp4_global_scale(block_max(amax), problem.divisor);
    if (first_item() == 0) *problem.out.global_scale.data = computed;
  }
  for_each_item(chunks, [&](int64_t row, int64_t chunk) {
    const float global_scale = partials != nullptr ? computed : load(problem.out.global_scale, row);
    float values[kChunk];
    load_chunk<kIdeal>(problem.x, row, chunk * kChunk, values);
    const uint32_t amax = chunk_amax(values);
    store_fp4(problem.out, row, chunk * kChunk, chunk, values, amax,
              nvfp4_block_scale(amax, global_scale));
  });
}

template <bool kIdeal>
void launch_quantizer(const Context& context, const Stream& stream,
                      const QuantizeProblem& problem) {
  const Items chunks(problem.x.rows, problem.x.columns / kChunk);
  if (problem.rule == QuantizerRule::kNvfp4Tensor) {
    const Grid grid = flat_grid(static_cast<int64_t>(chunks.count), kMaxPartials);
    const Scratch partials(context, stream, grid.blocks.x * sizeof(uint32_t));
    launch(stream, find_amax<kIdeal>, grid, problem.x, chunks, partials.as<uint32_t>());
    launch(stream, quantize_nvfp4_kernel<kIdeal>, grid, problem, chunks, partials.as<uint32_t>());
  } else if (problem.rule == QuantizerRule::kNvfp4Row) {
    quantize_nvfp4_rows(stream, problem);
  } else if (problem.rule == QuantizerRule::kNvfp4Given) {
    launch(stream, quantize_nvfp4_kernel<kIdeal>, chunks.grid(), problem, chunks, nullptr);
  } else {
    launch(stream, quantize_mxfp4_kernel<kIdeal>, chunks.grid(), problem, chunks);
  }
}

}  // namespace

void run(const Target& target, const QuantizeProblem& problem) {
  (is_ideal(problem.x) ? launch_quantizer<true>
                       : launch_quantizer<false>)(target.context, Stream(target.context), problem);
}

}  // namespace blockscale::gpu
