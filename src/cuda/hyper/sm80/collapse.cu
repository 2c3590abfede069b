// After prenorm_linear has multiplied the streams by fn, a block takes one token. It adds up the
// parts of the products, collapses the streams into x, and then normalizes what it wrote there.
// A second block works out the token's gates meanwhile.
#include "core/gemm/prenorm.h"
#include "core/quantize/rmsnorm.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/hyper/columns.cuh"
#include "cuda/hyper/sm80/collapse.h"
#include "cuda/runtime/scratch.h"

namespace blockscale::gpu::sm80 {
namespace {

using namespace hyper;

constexpr int kWarps = 8;
constexpr int kBlockColumns = kWarps * 32 * kRun;
constexpr int kPartColumns = 1024;
constexpr int kMaxParts = 32;

__device__ float logit_of(const Mixer& mixer, const PrenormArguments& product, int mix) {
  float sum = 0;
  float squares = 0;
#pragma unroll 16
  for (int part = 0; part < product.splits; ++part) {
    const int64_t index = part * product.x.rows + blockIdx.x;
    sum += product.products[index * mixer.fn.rows + mix];
    squares += product.squares[index];
  }
  const auto columns = static_cast<int>(product.x.columns);
  return load_affine(mixer, mix).logit(sum, inverse_rms(squares, columns, mixer.norm_eps));
}

// Every thread calls this, with the squares of the columns that it wrote.
__device__ void normalize_token(const CollapseProblem& problem, float squares) {
  __shared__ float parts[kWarps];
  squares = warp_sum(squares);
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  for (const float part : parts) squares += part;
  const float inv_rms = inverse_rms(squares, problem.width(), problem.mixer.norm_eps);
  for (int column = threadIdx.x * kRun; column < problem.width(); column += kBlockColumns) {
    float weight[kRun];
    load_chunk<false>(problem.mixer.norm_weight, 0, column, weight);
    const Run x = load_run(problem.input.x, blockIdx.x, column);
    store_run(problem.input.x, blockIdx.x, column,
              Run::rounded([&](int c) { return normalize(x[c], inv_rms, weight[c]); }));
  }
}

__device__ void collapse_token(const CollapseProblem& problem, const MatrixView& all_streams,
                               const float (&logits)[kMixes]) {
  float pre[kStreams];
  BS_UNROLL
  for (int i = 0; i < kStreams; ++i) pre[i] = pre_weight(logits[i], problem.mixer.eps);
  float squares = 0;
#pragma unroll 2
  for (int column = threadIdx.x * kRun; column < problem.width(); column += kBlockColumns) {
    StreamRuns streams;
    streams.load(all_streams, blockIdx.x, column);
    const Run x = streams.collapsed(pre);
    squares = add_squares(squares, x);
    store_run(problem.input.x, blockIdx.x, column, x);
  }
  if (problem.has_norm()) normalize_token(problem, squares);
}

__global__ void __launch_bounds__(kWarps * 32)
    hyper_finish_kernel(const CollapseProblem problem, const PrenormArguments product) {
  __shared__ float logits[kMixes];
  const Mixer& mixer = problem.mixer;
  if (blockIdx.x == 0) {
    prefetch_to_l2(threadIdx.x == 0 ? mixer.scale : mixer.base);
    if (problem.has_norm()) prefetch_chunk<false>(mixer.norm_weight, 0, threadIdx.x * 32);
  }
  begin_kernel();
  if (threadIdx.x < mixer.fn.rows) logits[threadIdx.x] = logit_of(mixer, product, threadIdx.x);
  __syncthreads();
  if (blockIdx.y == 0) return collapse_token(problem, product.x, logits);
  if (threadIdx.x != 0) return;
  float later[kMixes - kFirstPost];
  BS_UNROLL
  for (int mix = kFirstPost; mix < kMixes; ++mix) later[mix - kFirstPost] = logits[mix];
  store_gates(problem.gates, blockIdx.x, mixer, later);
}

}  // namespace

void collapse(const Target& target, const Stream& stream, const hyper::CollapseProblem& problem) {
  PrenormArguments product{.x = problem.current_streams(), .weight = problem.mixer.fn};
  product.splits = smaller<int64_t>(ceil_div(product.x.columns, kPartColumns), kMaxParts);
  const int64_t parts = product.splits * problem.tokens();
  const Scratch scratch(target.context, stream, parts * (1 + product.weight.rows) * sizeof(float));
  product.squares = scratch.as<float>();
  product.products = product.squares + parts;

  if (problem.has_update()) run(target, PostProblem{problem.streams, problem.update});
  run(target, product);
  launch(stream, hyper_finish_kernel,
         {dim3(problem.tokens(), problem.has_gates() ? 2 : 1), kWarps * 32}, problem, product);
  if (problem.has_fp8())
    run(target, Fp8Problem{read_only(problem.input.x), problem.input.fp8, kInputRule});
}

}  // namespace blockscale::gpu::sm80
