// Quantizers that need a whole row first: after RMSNorm, and NVFP4 with a global scale a row.
//
// One block takes one row, and its threads hold it in registers, so it is read once. Only rows of
// more than 32768 values are read again in each pass. A thread has one chunk if there are few rows,
// which is sooner done, and else two, which takes fewer instructions: those bound the kernel almost
// as tightly as memory does. A row's sum has the same order either way. For very many
// rows, blocks persist and keep the norm's weight in shared memory.
#include "cuda/quantize/rows.h"

#include "core/quantize/rmsnorm.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/device/encode.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxWarps = kMaxThreads / 32;
constexpr int kPersistentWarps = 28;  // in an SM, at this many registers:
constexpr int kPersistentRegisters = 72;
constexpr std::size_t kMaxStagedBytes = 44 << 10;  // more would need an opt-in
constexpr int kStreamed = 0;                       // in place of a number of chunks a thread

using Chunk = float[kChunk];

// This thread's chunks of the block's row: x plus the residual, and later their normalized values.
// Whole warps visit chunks; those beyond the row are zeros.
template <bool kIdeal, int kChunks, bool kPersistent>
class Row {
 public:
  __device__ Row(const MatrixView& x, const RmsNorm& norm, int index)
      : x_(x), norm_(norm), index_(index) {
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) raw_[i] = fetch_chunk<kIdeal>(x, index_, column(i));
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      add_residual(raw_[i], column(i), values_[i]);
      store_residual(column(i), values_[i]);
    }
  }

  __device__ int64_t index() const { return index_; }

  // A persistent block calls this once. Each thread keeps its own weights, as floats.
  static __device__ void stage_weight(const MatrixView& weight) {
    for (int i = 0; i < kChunks; ++i) {
      Chunk values;
      load_chunk<false>(weight, 0, column(i), values);
      BS_UNROLL
      for (int q = 0; q < kChunk / 4; ++q) {
        const float* four = values + 4 * q;
        staged(i, q) = weight.data == nullptr ? float4{1, 1, 1, 1}
                                              : float4{four[0], four[1], four[2], four[3]};
      }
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
    for (int i = 0; i < kChunks; ++i) {
      if constexpr (kPersistent) {
        scale_by_staged(i, values_[i]);
      } else {
        scale(kChunks == 1 ? raw_[0] : fetch_weight(column(i)), values_[i]);
      }
    }
  }

  // Calls visit(slot, column, values). `slot` numbers the chunks in registers, and is else 0.
  template <class Visit>
  __device__ void for_each(Visit visit, bool is_last_pass = false) const {
    BS_UNROLL
    for (int i = 0; i < kChunks; ++i) visit(i, column(i), values_[i]);
    if constexpr (kChunks == kStreamed) {
      for (int i = 0; i * blockDim.x * kChunk < x_.columns; ++i) {
        Chunk values;
        add_residual(fetch_chunk<kIdeal>(x_, index_, column(i)), column(i), values);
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
  __device__ bool has_residual() const { return !kPersistent && norm_.residual.data != nullptr; }

  static __device__ float4& staged(int i, int quad) {
    extern __shared__ float4 staged_weights[];
    return staged_weights[((threadIdx.x / 32 * kChunks + i) * (kChunk / 4) + quad) * 32 +
                          threadIdx.x % 32];
  }

  __device__ void scale_by_staged(int i, Chunk& values) const {
    BS_UNROLL
    for (int q = 0; q < kChunk / 4; ++q) {
      const float4 four = staged(i, q);
      const float weights[4] = {four.x, four.y, four.z, four.w};
      BS_UNROLL
      for (int j = 0; j < 4; ++j)
        values[4 * q + j] = blockscale::normalize(values[4 * q + j], inv_rms_, weights[j]);
    }
  }

  __device__ void add_residual(const RawChunk<kChunk>& x, int column, Chunk& values) const {
    if (!has_residual()) return x.convert(dtype_of<kIdeal>(x_), values);
    Chunk residual;
    load_chunk<kIdeal>(read_only(norm_.residual), index_, column, residual);
    x.convert(dtype_of<kIdeal>(x_), values);
    BS_UNROLL
    for (int i = 0; i < kChunk; ++i) values[i] += residual[i];
  }

  __device__ void store_residual(int column, const Chunk& values) const {
    if (has_residual()) store_chunk<kIdeal>(norm_.residual, index_, column, values);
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
  int index_;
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
  if (threadIdx.x == 0 && norm.inv_rms != nullptr) norm.inv_rms[row.index()] = found.inv_rms;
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
  if (threadIdx.x == 0) scales.data[row.index() * scales.stride] = global_scale;
  row.for_each(
      [&](int slot, int column, const Chunk& values) {
        if (column >= static_cast<int>(problem.x.columns)) return;
        const uint32_t own = kChunks == kStreamed ? chunk_amax(values) : amaxes[slot];
        store_fp4(problem.out, row.index(), column, column / kChunk, values, own,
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
            lanes_max<kLanes>(kChunks == kStreamed ? chunk_amax(values) : amaxes[slot]);
        if (column >= static_cast<int>(problem.x.columns)) return;
        const float scale = fp8_block_scale(problem.rule, is_spoiled ? kInfinityBits : amax);
        if (threadIdx.x % kLanes == 0) store_block_scale(problem.out, row.index(), column, scale);
        store_fp8(problem.out, row.index(), column, values, scale);
      },
      true);
}

// A prefetch brings a whole line of 128 bytes, so one a thread covers the row.
template <bool kIdeal, int kChunks>
__device__ __forceinline__ void prefetch_row(const MatrixView& view, int index) {
  prefetch_chunk<kIdeal>(view, index, threadIdx.x * larger(kChunks, 1) * kChunk);
}

// Rows are prefetched `ahead` of their use; the first ones, while the prior kernel ends. That is
// also the step of a persistent block.
template <class Problem, bool kNorm, bool kIdeal, int kChunks, bool kPersistent = false>
__global__ void __maxnreg__(kPersistent ? kPersistentRegisters : 65536 / kMaxThreads)
    row_kernel(const __grid_constant__ Problem problem, const __grid_constant__ RmsNorm norm,
               int ahead) {
  using R = Row<kIdeal, kChunks, kPersistent>;
  auto index = static_cast<int>(blockIdx.x);
  const auto prefetch_inputs = [&](int row) {
    prefetch_row<kIdeal, kChunks>(problem.x, row);
    if (!kPersistent && norm.residual.data != nullptr)
      prefetch_row<kIdeal, kChunks>(read_only(norm.residual), row);
  };
  if (index < ahead) {
    prefetch_inputs(index);
    prefetch_row<false, kChunks>(norm.weight, index);
  }
  begin_kernel();
  if constexpr (kPersistent) R::stage_weight(norm.weight);
  do {
    prefetch_inputs(index + ahead);
    R row(problem.x, norm, index);
    if constexpr (kNorm) normalize_row<kChunks>(row, static_cast<int>(problem.x.columns), norm);
    quantize_row<kNorm, kChunks>(row, problem);
    index += ahead;
  } while (kPersistent && index < static_cast<int>(problem.x.rows));
}

template <class Problem, bool kNorm, bool kIdeal>
void launch_as(const Stream& stream, const Problem& problem, const RmsNorm& norm) {
  const auto rows = static_cast<int>(problem.x.rows);
  const auto warps_at_one =
      static_cast<int>(larger<int64_t>(ceil_div(problem.x.columns, 32 * kChunk), 1));
  const int sms = stream.info().sms;
  const bool takes_one = warps_at_one == 1 || (warps_at_one <= kMaxWarps && rows <= sms);
  const int warps = takes_one ? warps_at_one : smaller(ceil_div(warps_at_one, 2), kMaxWarps);
  const int resident = sms * larger(kPersistentWarps / warps, 1);
  // Prefetching much further slows the kernel down.
  int ahead = ceil_div(resident, norm.residual.data == nullptr || takes_one ? 2 : 4);
  Grid grid{dim3(rows), warps * 32};
  auto* kernel =
      takes_one ? row_kernel<Problem, kNorm, kIdeal, 1> : row_kernel<Problem, kNorm, kIdeal, 2>;
  if (warps_at_one > 2 * kMaxWarps) kernel = row_kernel<Problem, kNorm, false, kStreamed>;
  // With a residual, or to FP8, memory sets the pace even without this.
  if constexpr (kNorm && kIdeal && std::is_same_v<Problem, QuantizeProblem>) {
    const std::size_t weight_bytes = grid.threads * 2 * sizeof(Chunk);
    if (!takes_one && norm.residual.data == nullptr && rows > 2 * resident &&
        weight_bytes <= kMaxStagedBytes) {
      kernel = row_kernel<Problem, kNorm, kIdeal, 2, true>;
      grid = {dim3(resident), grid.threads, weight_bytes};
      ahead = resident;
    }
  }
  launch(stream, kernel, grid, problem, norm, ahead);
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

void run(const Target& target, const NormProblem<QuantizeProblem>& problem) {
  launch_rows<QuantizeProblem, true>(Stream(target.context), problem.quantizer, problem.norm);
}

void run(const Target& target, const NormProblem<Fp8Problem>& problem) {
  launch_rows<Fp8Problem, true>(Stream(target.context), problem.quantizer, problem.norm);
}

}  // namespace blockscale::gpu
