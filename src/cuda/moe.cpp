// The expert layer, in the five steps of core/expert_layer.h.
#include "cuda/backend.h"
#include "cuda/common/expert_steps.h"
#include "cuda/runtime/scratch.h"
#include "cuda/sm90/experts.h"

namespace blockscale::gpu {
namespace {

void run_fused(const sm90::ExpertLaunch& launch, const sm90::ExpertKernels& kernels) {
  const auto& [stream, options, problem, buffers] = launch;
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

void run_unfused(const Context& context, const sm90::ExpertLaunch& launch) {
  const auto& [stream, options, problem, buffers] = launch;
  const Experts& experts = problem.experts;
  gather_rows(stream, problem, buffers, 0);
  linear(context, options,
         expert_product(problem, buffers.plan, experts.gate_up, buffers.x, buffers.sums));
  stage_hidden(stream, problem, buffers, false);
  linear(context, options,
         expert_product(problem, buffers.plan, experts.down, buffers.h, buffers.results));
  combine(stream, problem, buffers);
}

}  // namespace

void moe(const Context& context, const Options& options, const MoeProblem& problem) {
  const Stream stream(context);
  const std::optional<sm90::ExpertKernels> kernels =
      uses_hopper_kernels(stream, options) ? sm90::choose_kernels(problem) : std::nullopt;
  const RowSizes sizes = row_sizes(problem, kernels.has_value());
  const int64_t rows = ExpertWorkspace::chunk_rows(sizes, problem.source.rows());
  const bool is_given = problem.workspace != nullptr;
  const Scratch own(context, stream, is_given ? 0 : ExpertWorkspace::bytes(sizes, rows));
  const ExpertWorkspace memory(is_given ? problem.workspace : own.as<void>(), sizes, rows);
  for_each_chunk(problem, rows, [&](const MoeProblem& chunk) {
    const ExpertBuffers buffers(chunk, memory, kernels.has_value());
    const sm90::ExpertLaunch launch{stream, options, chunk, buffers};
    if (chunk.source.experts == 0 || rows == 0) {
      combine(stream, chunk, buffers);
    } else if (kHasHopperCode && kernels) {
      run_fused(launch, *kernels);
    } else {
      run_unfused(context, launch);
    }
  });
}

}  // namespace blockscale::gpu
