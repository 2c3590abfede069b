// Quantizers that need a whole row first: after RMSNorm, and NVFP4 with a global scale a row.
//
// One block takes one row, and its threads hold it in registers, so it is read once. Only rows of
// more than 32768 values are read again in each pass. A thread has one chunk if there are few rows,
// which is sooner done, and else two, which takes fewer instructions: those bound the kernel almost
// as tightly as memory does. A row's sum has the same order either way.
#include "cuda/common/rows.h"

#include "core/rmsnorm.h"
#include "cuda/backend.h"
#include "cuda/common/elementwise.cuh"
#include "cuda/common/encode.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kStreamed = 0;  // in place of a number of chunks a thread

using Chunk = float[kChunk];

// This thread's chunks of the block's row: x plus the residual, and later their normalized values.
// Whole warps visit chunks; those beyond the row are zeros.
template <bool kIdeal, int kChunks>
class Row {
 public:
  __device__ Row(const MatrixView& x, const RmsNorm& norm) : x_(x), norm_(norm) {
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) raw_[i] = fetch_chunk<kIdeal>(x, blockIdx.x, column(i));
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      add_residual(raw_[i], column(i), values_[i]);
      store_residual(column(i), values_[i]);
    }
  }

  // Starts reading the weight during the reduction, if there are registers to spare.
  __device__ void expect_weight() {
    if constexpr (kChunks == 1) raw_[0] = fetch_weight(column(0));
  }

  __device__ void normalize(float inv_rms) {
    inv_rms_ = inv_rms;
    is_normalized_ = true;
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i)
      scale(kChunks == 1 ? raw_[0] : fetch_weight(column(i)), values_[i]);
  }

  // Calls visit(slot, column, values). `slot` numbers the chunks in registers, and is else 0.
  template <class Visit>
  __device__ void for_each(Visit visit, bool is_last_pass = false) const {
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) visit(i, column(i), values_[i]);
    if constexpr (kChunks == kStreamed) {
      for (int i = 0; i * blockDim.x * kChunk < x_.columns; ++i) {
        Chunk values;
        add_residual(fetch_chunk<kIdeal>(x_, blockIdx.x, column(i)), column(i), values);
        if (is_last_pass) store_residual(column(i), values);
        if (is_normalized_) scale(fetch_weight(column(i)), values);
        visit(0, column(i), values);
      }
    }
  }

  static __device__ int column(int i) {
    return static_cast<int>(i * blockDim.x + threadIdx.x) * kChunk;
  }

 private:
  __device__ void add_residual(const RawChunk<kChunk>& x, int column, Chunk& values) const {
    if (norm_.residual.data == nullptr) return x.convert(dtype_of<kIdeal>(x_), values);
    Chunk residual;
    load_chunk<kIdeal>(read_only(norm_.residual), blockIdx.x, column, residual);
    x.convert(dtype_of<kIdeal>(x_), values);
    BS_UNROLL
    for (int i = 0; i < kChunk; ++i) values[i] += residual[i];
  }

  __device__ void store_residual(int column, const Chunk& values) const {
    if (norm_.residual.data != nullptr)
      store_chunk<kIdeal>(norm_.residual, blockIdx.x, column, values);
  }

  __device__ RawChunk<kChunk> fetch_weight(int column) const {
    if (norm_.weight.data == nullptr) return {};
    if constexpr (!kIdeal) return fetch_chunk<false>(norm_.weight, 0, column);
    RawChunk<kChunk> raw{};
    if (column >= static_cast<int>(x_.columns)) return raw;
    const char* source = address<false>(norm_.weight, 0, column);
    norm_.weight.dtype == DType::kFloat32 ? raw.read<kChunk>(source) : raw.read<kChunk / 2>(source);
    return raw;
  }

  __device__ void scale(const RawChunk<kChunk>& raw_weight, Chunk& values) const {
    if (norm_.weight.data == nullptr) {
      BS_UNROLL
      for (float& value : values) value *= inv_rms_;
      return;
    }
    Chunk weight;
    raw_weight.convert(norm_.weight.dtype, weight);
    BS_UNROLL
    for (int i = 0; i < kChunk; ++i)
      values[i] = blockscale::normalize(values[i], inv_rms_, weight[i]);
  }

  static constexpr int kSlots = kChunks == kStreamed ? 1 : kChunks;
  const MatrixView& x_;
  const RmsNorm& norm_;
  RawChunk<kChunk> raw_[kSlots];
  Chunk values_[kSlots];
  float inv_rms_ = 1;
  bool is_normalized_ = false;
};

struct Norm {
  float inv_rms;
  bool overflowed;
};

// Adds up each run of 32 chunks, then the runs. The first warp alone does the divisions.
template <int kChunks, class R>
__device__ __forceinline__ Norm measure(const R& row, int columns, float eps, float factor) {
  __shared__ float runs[2 * 32];
  __shared__ Norm result;
  float sums[kChunks + 1] = {};
  row.for_each([&](int slot, int, const Chunk& values) {
    BS_UNROLL
    for (const float value : values) sums[slot] = fmaf(value * factor, value * factor, sums[slot]);
  });
  const unsigned warps = blockDim.x / 32;
  constexpr int kSlots = larger(kChunks, 1);
  BS_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    const float run = warp_sum(sums[slot]);
    if (threadIdx.x % 32 == 0) runs[slot * warps + threadIdx.x / 32] = run;
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    const auto run = [&](unsigned index) { return index < kSlots * warps ? runs[index] : 0; };
    const float sum = warp_sum(run(threadIdx.x) + run(threadIdx.x + 32));
    if (threadIdx.x == 0)
      result = {inverse_rms(sum, columns, eps, factor), float_bits(sum) == kInfinityBits};
  }
  __syncthreads();
  return result;
}

template <int kChunks, class R>
__device__ __forceinline__ void normalize_row(R& row, int columns, const RmsNorm& norm) {
  row.expect_weight();
  Norm found = measure<kChunks>(row, columns, norm.eps, 1);
  if (found.overflowed) found = measure<kChunks>(row, columns, norm.eps, kRescueFactor);
  if (threadIdx.x == 0 && norm.inv_rms != nullptr) norm.inv_rms[blockIdx.x] = found.inv_rms;
  row.normalize(found.inv_rms);
}

// After a norm, one value that is not finite spoils its row.
template <bool kNorm, int kChunks, class R>
__device__ __forceinline__ void quantize_row(const R& row, const QuantizeProblem& problem) {
  uint32_t amaxes[kChunks + 1];
  uint32_t amax = 0;
  row.for_each([&](int slot, int, const Chunk& values) {
    amaxes[slot] = chunk_amax(values);
    amax = larger(amax, kNorm ? amaxes[slot] : finite_chunk_amax(values, amaxes[slot]));
  });
  amax = block_max(amax);
  const bool is_spoiled = kNorm && amax >= kInfinityBits;
  const float global_scale = nvfp4_global_scale(is_spoiled ? 0 : amax, problem.divisor);
  const auto& scales = problem.out.global_scale;
  if (threadIdx.x == 0) scales.data[blockIdx.x * scales.stride] = global_scale;
  row.for_each(
      [&](int slot, int column, const Chunk& values) {
        if (column >= static_cast<int>(problem.x.columns)) return;
        const uint32_t own = kChunks == kStreamed ? chunk_amax(values) : amaxes[slot];
        store_fp4(problem.out, blockIdx.x, column, column / kChunk, values,
                  nvfp4_block_scale(is_spoiled ? amax : own, global_scale));
      },
      true);
}

template <bool kNorm, int kChunks, class R>
__device__ __forceinline__ void quantize_row(const R& row, const Fp8Problem& problem) {
  constexpr int kLanes = 128 / kChunk;
  uint32_t amaxes[kChunks + 1];
  bool is_bad = false;
  row.for_each([&](int slot, int, const Chunk& values) {
    amaxes[slot] = chunk_amax(values);
    is_bad |= amaxes[slot] >= kInfinityBits;
  });
  const bool is_spoiled = __syncthreads_or(is_bad) != 0;
  row.for_each(
      [&](int slot, int column, const Chunk& values) {
        const uint32_t amax =
            group_max<kLanes>(kChunks == kStreamed ? chunk_amax(values) : amaxes[slot]);
        if (column >= static_cast<int>(problem.x.columns)) return;
        const float scale = fp8_block_scale(problem.rule, is_spoiled ? kInfinityBits : amax);
        if (threadIdx.x % kLanes == 0) store_block_scale(problem.out, blockIdx.x, column, scale);
        store_fp8(problem.out, blockIdx.x, column, values, scale);
      },
      true);
}

// Block b prefetches for block b + rows_ahead, which starts about when it ends. The first blocks
// prefetch their own rows while the prior kernel ends.
template <class Problem, bool kNorm, bool kIdeal, int kChunks>
__global__ void __launch_bounds__(kMaxThreads)
    row_kernel(const __grid_constant__ Problem problem, const __grid_constant__ RmsNorm norm,
               unsigned rows_ahead) {
  using R = Row<kIdeal, kChunks>;
  const auto prefetch = [&](const MatrixView& view, unsigned row) {
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) prefetch_chunk<kIdeal>(view, row, R::column(i));
  };
  const auto prefetch_inputs = [&](unsigned row) {
    prefetch(problem.x, row);
    if (norm.residual.data != nullptr) prefetch(read_only(norm.residual), row);
  };
  if (blockIdx.x < rows_ahead) {
    prefetch_inputs(blockIdx.x);
    for (int i = 0; i < kChunks; ++i) prefetch_chunk<false>(norm.weight, blockIdx.x, R::column(i));
  }
  begin_kernel();
  prefetch_inputs(blockIdx.x + rows_ahead);
  R row(problem.x, norm);
  if constexpr (kNorm) normalize_row<kChunks>(row, static_cast<int>(problem.x.columns), norm);
  quantize_row<kNorm, kChunks>(row, problem);
}

template <class Problem, bool kNorm, bool kIdeal>
void launch_as(const Stream& stream, const Problem& problem, const RmsNorm& norm) {
  const int64_t chunks = larger<int64_t>(ceil_div(problem.x.columns, kChunk), 1);
  const int kOne = atoi(getenv("ONE"));
  const int kAhead = atoi(getenv("AHEAD"));
  auto* kernel = row_kernel<Problem, kNorm, false, kStreamed>;
  int64_t threads = kMaxThreads;
  if (chunks <= kMaxThreads && (chunks <= 32 || problem.x.rows <= kOne)) {
    kernel = row_kernel<Problem, kNorm, kIdeal, 1>;
    threads = round_up(chunks, 32);
  } else if (chunks <= 2 * kMaxThreads) {
    kernel = row_kernel<Problem, kNorm, kIdeal, 2>;
    threads = round_up(ceil_div(chunks, 2), 32);
  }
  launch(stream, kernel, {dim3(static_cast<unsigned>(problem.x.rows)), static_cast<int>(threads)},
         problem, norm,
         static_cast<unsigned>(kAhead ? ceil_div(stream.info().sms * kAhead * 448, chunks) : 0));
}

template <class Problem, bool kNorm>
void launch_rows(const Stream& stream, const Problem& problem, RmsNorm norm) {
  if (norm.weight.data == nullptr) norm.weight = {};
  const bool all_ideal = is_ideal(problem.x) &&
                         (norm.residual.data == nullptr || is_ideal(norm.residual)) &&
                         is_aligned(norm.weight.data, 16);
  (all_ideal ? launch_as<Problem, kNorm, true> : launch_as<Problem, kNorm, false>)(stream, problem,
                                                                                   norm);
}

}  // namespace

void quantize_nvfp4_rows(const Stream& stream, const QuantizeProblem& problem) {
  launch_rows<QuantizeProblem, false>(stream, problem, {});
}

void rmsnorm_nvfp4(const Context& context, const QuantizeProblem& problem, const RmsNorm& norm) {
  launch_rows<QuantizeProblem, true>(Stream(context), problem, norm);
}

void rmsnorm_fp8(const Context& context, const Fp8Problem& problem, const RmsNorm& norm) {
  launch_rows<Fp8Problem, true>(Stream(context), problem, norm);
}

}  // namespace blockscale::gpu
