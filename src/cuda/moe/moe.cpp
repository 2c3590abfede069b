// The expert layer, in the five steps of core/moe/layer.h.
#include "cuda/moe/sm90/experts.h"
#include "cuda/moe/steps.h"
#include "cuda/runtime/scratch.h"

namespace blockscale::gpu {
namespace {

void run_fused(const Stream& stream, const Options& options, const MoeProblem& problem,
               const ExpertBuffers& buffers, const sm90::ExpertKernels& kernels) {
  const sm90::ExpertLaunch launch{stream, options, problem, buffers};
  gather_rows(stream, problem, buffers, kernels.tile_rows());
  launch.gate_up(kernels.gate_up);
  if (buffers.h.format != Activations::kBf16) stage_hidden(stream, problem, buffers, true);
  const MutableMatrixView& out = problem.out;
  if (problem.source.is_masked && problem.experts.down.bias.data == nullptr &&
      out.dtype == DType::kBFloat16 && is_aligned(out.data, 16) &&
      (out.row_stride | problem.out_step) % 8 == 0) {
    launch.down(kernels.down, out, problem.out_step - problem.source.tokens * out.row_stride);
    return;
  }
  launch.down(kernels.down, buffers.results, 0);
  combine(stream, problem, buffers);
}

void run_unfused(const Stream& stream, const Target& target, const MoeProblem& problem,
                 const ExpertBuffers& buffers) {
  const Experts& experts = problem.experts;
  gather_rows(stream, problem, buffers, 0);
  run(target, expert_product(problem, buffers.plan, experts.gate_up, buffers.x, buffers.sums));
  stage_hidden(stream, problem, buffers, false);
  run(target, expert_product(problem, buffers.plan, experts.down, buffers.h, buffers.results));
  combine(stream, problem, buffers);
}

}  // namespace

void run(const Target& target, const MoeProblem& problem) {
  const Stream stream(target.context);
  const std::optional<sm90::ExpertKernels> kernels =
      uses_hopper_kernels(stream, target.options) ? sm90::choose_kernels(problem) : std::nullopt;
  const RowSizes sizes = row_sizes(problem, kernels.has_value());
  const int64_t rows = ExpertWorkspace::chunk_rows(sizes, problem.source.rows());
  const bool is_given = problem.workspace != nullptr;
  const Scratch own(target.context, stream, is_given ? 0 : ExpertWorkspace::bytes(sizes, rows));
  const ExpertWorkspace memory(is_given ? problem.workspace : own.as<void>(), sizes, rows);
  for_each_chunk(problem, rows, [&](const MoeProblem& chunk) {
    const ExpertBuffers buffers(chunk, memory, kernels.has_value());
    if (chunk.source.experts == 0 || rows == 0) {
      combine(stream, chunk, buffers);
    } else if (kHasHopperCode && kernels) {
      run_fused(stream, target.options, chunk, buffers, *kernels);
    } else {
      run_unfused(stream, target, chunk, buffers);
    }
  });
}

}  // namespace blockscale::gpu
