// The hyper-connections' calls, as their backends take them.
#pragma once

#include "blockscale/hyper.h"
#include "core/base.h"
#include "core/target.h"

namespace blockscale::hyper {

struct PostProblem {
  MatrixView streams;
  Update update;
};

// pre, post_pre and head.
struct CollapseProblem {
  MatrixView streams;
  Update update;  // without data, unless it comes first
  Mixer mixer;
  Input input;
  MutableGates gates;  // none for the head

  BS_INLINE bool has_update() const { return update.y.data != nullptr; }
  BS_INLINE bool has_gates() const { return gates.post != nullptr; }
  BS_INLINE bool has_norm() const { return mixer.norm_weight.data != nullptr; }
  BS_INLINE bool has_fp8() const { return input.fp8.codes != nullptr; }
  BS_INLINE int64_t tokens() const { return streams.rows; }
  BS_INLINE int width() const { return static_cast<int>(input.x.columns); }

  // Those that are collapsed.
  MatrixView current_streams() const { return has_update() ? read_only(update.out) : streams; }
};

}  // namespace blockscale::hyper

namespace blockscale::cpu {
void run(const Target& target, const hyper::PostProblem& problem);
void run(const Target& target, const hyper::CollapseProblem& problem);
}  // namespace blockscale::cpu

namespace blockscale::gpu {
void run(const Target& target, const hyper::PostProblem& problem);
void run(const Target& target, const hyper::CollapseProblem& problem);
}  // namespace blockscale::gpu
