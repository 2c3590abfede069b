// The expert layer, in the five steps of core/moe/layer.h, unless it is thin.
//
// Each of the shared expert's steps is launched after the routed experts' own, and its products run
// beside theirs. The routed first product still stands between the gather and every kernel that
// reads the plan ahead. With many tokens, the shared expert's second product is also the combine.
#include "core/moe/combining.h"
#include "core/moe/routing.h"
#include "cuda/moe/sm90/experts.h"
#include "cuda/moe/sm90/thin.h"
#include "cuda/moe/steps.h"
#include "cuda/runtime/scratch.h"

namespace blockscale::gpu {
namespace {

// Up to about one wave of blocks, one launch stages both kinds of h. Beyond, the routed rows gain
// more from their own kernel, which has fewer registers.
constexpr int64_t kMostJointRows = 1024;

class Chunk {
 public:
  Chunk(const Stream& stream, const Target& target, const MoeProblem& problem,
        const ExpertWorkspace& memory, bool is_fused)
      : stream_(stream),
        target_(target),
        problem_(problem),
        buffers_(problem, memory, is_fused),
        shared_(shared_buffers(problem, memory, buffers_)),
        memory_(memory) {}

  void run_fused(const sm90::ExpertKernels& kernels) const {
    const sm90::ExpertLaunch launch{stream_, target_.options, problem_, buffers_};
    const RowSource& source = problem_.source;
    if (picks_rows(kernels.gate_up)) {
      const ListedRows listed = listed_rows();
      list_rows(stream_, problem_, buffers_, kernels.tile_rows(), listed);
      launch.gate_up(kernels.gate_up, &listed);
    } else {
      gather_rows(stream_, problem_, buffers_, kernels.tile_rows(), gathers_shared_x());
      launch.gate_up(kernels.gate_up, nullptr);
    }
    const bool quantizes = buffers_.h.format != Activations::kBf16;
    const bool is_joint = quantizes && may_stage_jointly();
    start_shared(gathers_shared_x(), is_joint ? &buffers_ : nullptr, true);
    if (quantizes && !is_joint) stage_hidden(stream_, problem_, buffers_, true);
    const MutableMatrixView& out = problem_.out;
    if (source.is_masked && problem_.experts.down.bias.data == nullptr &&
        out.dtype == DType::kBFloat16 && is_aligned(out.data, 16) &&
        (out.row_stride | problem_.out_step) % 8 == 0) {
      launch.down(kernels.down, out, problem_.out_step - source.tokens * out.row_stride);
      return;
    }
    launch.down(kernels.down, buffers_.results, 0);
    finish(true);
  }

  void run_unfused() const {
    const Experts& experts = problem_.experts;
    const RowPlan& plan = buffers_.plan;
    gather_rows(stream_, problem_, buffers_, 0, gathers_shared_x());
    run(target_, expert_product(problem_, plan, experts.gate_up, buffers_.x, buffers_.sums));
    const bool is_joint = may_stage_jointly() && experts.gate_up.bias.data == nullptr;
    start_shared(gathers_shared_x(), is_joint ? &buffers_ : nullptr);
    if (!is_joint) stage_hidden(stream_, problem_, buffers_, false);
    run(target_, expert_product(problem_, plan, experts.down, buffers_.h, buffers_.results));
    finish();
  }

  void run_without_rows() const {
    start_shared(false, nullptr);
    finish();
  }

 private:
  bool gathers_shared_x() const { return shared_ && shared_->continues_x; }

  bool may_stage_jointly() const { return shared_ && problem_.source.rows() <= kMostJointRows; }

  bool picks_rows(const plan::ExpertKernel& kernel) const {
    const RowSource& source = problem_.source;
    const auto* x = std::get_if<MatrixView>(&problem_.x);
    return !source.is_masked && x != nullptr && x->dtype == DType::kBFloat16 &&
           rows_are_aligned(*x, 16) &&
           plan::picks_rows(kernel, source.tokens, source.top_k(),
                            static_cast<int>(problem_.sum_columns(problem_.width) / 2));
  }

  // The list lies in the room for block scales, which such an x lacks. It takes half at most.
  ListedRows listed_rows() const {
    StagedRows own = buffers_.x;
    own.scales = memory_.inner_scales;  // free until h is quantized
    return {shared_ && shared_->continues_x ? shared_->x : own,
            reinterpret_cast<uint16_t*>(memory_.block_scales)};
  }

  void multiply_shared(LinearProblem product, bool follows_routed_kernel) const {
    product.is_independent = follows_routed_kernel;
    run(target_, product);
  }

  // Up to its h.
  void start_shared(bool has_x, const ExpertBuffers* joint, bool is_fused = false) const {
    if (!shared_) return;
    if (!has_x) stage_tokens(stream_, problem_, shared_->x);
    multiply_shared(shared_->gate_up(), is_fused && has_x);
    stage_shared_hidden(stream_, problem_, *shared_, joint, is_fused);
  }

  bool try_combining_in_shared_product() const {
    const RowSource& source = problem_.source;
    if (!shared_ || source.experts == 0 || source.top_k() == 0 ||
        problem_.experts.down.bias.data != nullptr)
      return false;
    MutableMatrixView out = problem_.out;
    out.rows = source.tokens;
    return try_combining(target_, shared_->down(out),
                         {read_only(buffers_.results), buffers_.plan.places, source.routing.weights,
                          source.routing.scale});
  }

  void finish(bool is_fused = false) const {
    if (try_combining_in_shared_product()) return;
    if (shared_) multiply_shared(shared_->down(shared_->results), is_fused);
    combine(stream_, problem_, buffers_, shared_ ? read_only(shared_->results) : MatrixView{});
  }

  const Stream& stream_;
  const Target& target_;
  const MoeProblem& problem_;
  ExpertBuffers buffers_;
  std::optional<SharedBuffers> shared_;
  const ExpertWorkspace& memory_;
};

}  // namespace

void run(const Target& target, const MoeProblem& problem) {
  const Stream stream(target.context);
  const bool is_hopper = uses_hopper_kernels(stream, target.options);
  if (is_hopper && sm90::try_thin_moe(stream, target, problem)) return;
  if (problem.router) {
    run(target, *problem.router);
    MoeProblem routed = problem;
    routed.router.reset();
    if (is_hopper && sm90::try_thin_moe(stream, target, routed)) return;
  }
  const std::optional<sm90::ExpertKernels> kernels =
      is_hopper ? sm90::choose_kernels(problem) : std::nullopt;
  const ChunkSize size(problem, kernels.has_value());
  const bool is_given = problem.workspace != nullptr;
  const Scratch own(target.context, stream, is_given ? 0 : size.bytes());
  const ExpertWorkspace memory = size.lay_out(is_given ? problem.workspace : own.as<void>());
  const auto run_chunk = [&](const MoeProblem& part) {
    const Chunk chunk(stream, target, part, memory, kernels.has_value());
    if (part.source.experts == 0 || size.rows == 0) {
      chunk.run_without_rows();
    } else if (kHasHopperCode && kernels) {
      chunk.run_fused(*kernels);
    } else {
      chunk.run_unfused();
    }
  };
  for_each_chunk(problem, size.rows, run_chunk, size.tokens());
}

}  // namespace blockscale::gpu
