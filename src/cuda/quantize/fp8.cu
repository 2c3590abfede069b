// The FP8 quantizer. A thread takes chunks of 16 values, and neighbouring lanes share a block.
#include "cuda/device/fp8_strips.cuh"

namespace blockscale::gpu {
namespace {

template <bool kIdeal, int kWidth>
__global__ void __launch_bounds__(kFlatThreads)
    quantize_strips(const Fp8Problem problem, const Items chunks) {
  prefetch_first_chunk<kIdeal>(problem.x, chunks);
  begin_kernel();
  for_each_item(chunks, [&](int64_t row, int64_t chunk) {
    quantize_chunk<kIdeal, kWidth>(problem, problem.x, row, row, chunk);
  });
}

constexpr int kPatchColumns = 128;
constexpr int kPatchLanes = kPatchColumns / kChunk;
constexpr int kPassRows = kFlatThreads / kPatchLanes;

// The largest value among the threads whose columns lie in the same block.
template <int kSide>
__device__ __forceinline__ uint32_t square_max(uint32_t value) {
  __shared__ uint32_t warp_values[kFlatThreads / 32][kPatchLanes];
  value = lanes_max<kSide / kChunk>(value);
  for (int distance = kPatchLanes; distance < 32; distance *= 2)
    value = larger(value, __shfl_xor_sync(~0U, value, distance));
  __syncthreads();  // the last call has been read
  if (threadIdx.x % 32 < kPatchLanes) warp_values[threadIdx.x / 32][threadIdx.x % 32] = value;
  __syncthreads();
  for (const auto& lanes : warp_values) value = larger(value, lanes[threadIdx.x % kPatchLanes]);
  return value;
}

// Square blocks. A thread block holds a patch of kSide rows x 128 columns in its registers.
template <bool kIdeal, int kSide>
__global__ void __launch_bounds__(kFlatThreads)
    quantize_squares(const Fp8Problem problem, const Items patches, int height) {
  begin_kernel();
  const int bands = ceil_div(height, kSide);
  for (uint64_t patch = blockIdx.x; patch < patches.count; patch += gridDim.x) {
    const auto band = static_cast<int>(patches.row(patch));
    const int64_t column =
        int64_t{patches.position(patch)} * kPatchColumns + threadIdx.x % kPatchLanes * kChunk;
    const int first_row =
        band / bands * height + band % bands * kSide + static_cast<int>(threadIdx.x / kPatchLanes);
    const int end_row = (band / bands + 1) * height;
    float values[kSide / kPassRows][kChunk];
    uint32_t amax = 0;
    BS_UNROLL
    for (int pass = 0; pass < kSide / kPassRows; ++pass) {
      const int row = first_row + pass * kPassRows;
      load_chunk<kIdeal>(problem.x, row, row < end_row ? column : problem.x.columns, values[pass]);
    }
    BS_UNROLL
    for (const auto& chunk : values) amax = larger(amax, chunk_amax(chunk));
    const float scale = fp8_block_scale(problem.rule, square_max<kSide>(amax));
    if (threadIdx.x < kPatchLanes && column % kSide == 0 && column < problem.x.columns) {
      store_block_scale(problem.out, band, column, scale);
    }
    BS_UNROLL
    for (int pass = 0; pass < kSide / kPassRows; ++pass) {
      const int row = first_row + pass * kPassRows;
      if (row < end_row) store_fp8(problem.out, row, column, values[pass], scale);
    }
  }
}

template <bool kIdeal, int kWidth>
void launch_quantizer(const Stream& stream, const Fp8Problem& problem) {
  const MutableFp8View& out = problem.out;
  if (out.block_rows == 1) {
    const Items chunks(out.rows, round_up(out.columns, kWidth) / kChunk);
    launch(stream, quantize_strips<kIdeal, kWidth>, chunks.grid(), problem, chunks);
  } else {
    const Items patches(out.matrices * scale_rows_per_matrix(out),
                        ceil_div(out.columns, kPatchColumns));
    launch(stream, quantize_squares<kIdeal, kWidth>,
           flat_grid(static_cast<int64_t>(patches.count) * kFlatThreads), problem, patches,
           static_cast<int>(out.rows / out.matrices));
  }
}

}  // namespace

void run(const Target& target, const Fp8Problem& problem) {
  const Stream stream(target.context);
  if (problem.out.block_columns == 128) {
    (is_ideal(problem.x) ? launch_quantizer<true, 128> : launch_quantizer<false, 128>)(stream,
                                                                                       problem);
  } else {
    (is_ideal(problem.x) ? launch_quantizer<true, 32> : launch_quantizer<false, 32>)(stream,
                                                                                     problem);
  }
}

}  // namespace blockscale::gpu
