// The host side of the fused expert kernel.
#pragma once

#include <optional>

#include "blockscale/options.h"
#include "core/moe/layer.h"
#include "cuda/runtime/device.h"
#include "plan/expert_plan.h"

namespace blockscale::gpu::sm90 {

struct ExpertKernels {
  plan::ExpertKernel gate_up;
  plan::ExpertKernel down;

  int tile_rows() const { return smaller(gate_up.most_rows(), down.most_rows()); }
};

// None if the formats or layouts are not those that the kernel takes.
std::optional<ExpertKernels> choose_kernels(const MoeProblem& problem);

struct ExpertLaunch {
  const Stream& stream;
  const Options& options;
  const MoeProblem& problem;
  const ExpertBuffers& buffers;

  // From x to the sums, activated. Unless `listed` is null, the kernel picks its rows from there.
  void gate_up(const plan::ExpertKernel& kernel, const ListedRows* listed) const;

  // From h to bfloat16 rows that are aligned to 16 bytes. Each expert's are `step` further on.
  void down(const plan::ExpertKernel& kernel, const MutableMatrixView& out, int64_t step) const;
};

}  // namespace blockscale::gpu::sm90
