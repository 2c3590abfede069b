// Hyper-connections, a token at a time.
#include "core/hyper/mixing.h"
#include "core/hyper/problems.h"
#include "core/quantize/rmsnorm.h"
#include "cpu/dot.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace blockscale::cpu {
namespace {

using namespace hyper;

struct Column {
  float values[kStreams];
};

Column column_of(const float* streams, int64_t width, int64_t column) {
  Column found{};
  for (int i = 0; i < kStreams; ++i) found.values[i] = streams[i * width + column];
  return found;
}

// Stores x in `row`, and the gates.
void collapse_token(const FloatKernels& isa, const CollapseProblem& problem, int64_t token,
                    const float* streams, float* row) {
  const Mixer& mixer = problem.mixer;
  const int width = problem.width();
  const int columns = kStreams * width;
  const auto squares = static_cast<float>(isa.sum_of_squares(streams, columns));
  const float inv_rms = inverse_rms(squares, columns, mixer.norm_eps);
  const auto logit = [&](int mix) {
    const float* weights = static_cast<const float*>(mixer.fn.data) + mix * mixer.fn.row_stride;
    return load_affine(mixer, mix).logit(dot(streams, weights, columns), inv_rms);
  };
  float pre[kStreams];
  for (int i = 0; i < kStreams; ++i) pre[i] = pre_weight(logit(i), mixer.eps);
  for (int d = 0; d < width; ++d) row[d] = collapse(pre, column_of(streams, width, d).values);
  isa.store_row(row, problem.input.x, token);
  if (!problem.has_gates()) return;
  float logits[kMixes - kFirstPost];
  for (int mix = kFirstPost; mix < kMixes; ++mix) logits[mix - kFirstPost] = logit(mix);
  store_gates(problem.gates, token, mixer, logits);
}

// The norm takes x as it was rounded.
void normalize_token(const FloatKernels& isa, const CollapseProblem& problem, int64_t token,
                     float* row, float* weight) {
  const int width = problem.width();
  isa.load_row(read_only(problem.input.x), token, false, row);
  isa.load_row(problem.mixer.norm_weight, 0, false, weight);
  const auto squares = static_cast<float>(isa.sum_of_squares(row, width));
  isa.normalize(row, width, inverse_rms(squares, width, problem.mixer.norm_eps), weight);
  isa.store_row(row, problem.input.x, token);
}

}  // namespace

void run(const Target& target, const hyper::PostProblem& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  const int64_t width = problem.update.y.columns;
  const int64_t floats = problem.streams.columns + width;
  for_each_row(target.context, problem.streams.rows, floats, [&](int64_t token, float* streams) {
    float* row = streams + kStreams * width;
    isa.load_row(problem.streams, token, false, streams);
    isa.load_row(problem.update.y, token, false, row);
    const TokenGates token_gates = load_gates(problem.update.gates, token);
#pragma omp simd
    for (int64_t d = 0; d < width; ++d) {
      const Column old = column_of(streams, width, d);
      for (int j = 0; j < kStreams; ++j)
        streams[j * width + d] = token_gates.mix(j, row[d], old.values);
    }
    isa.store_row(streams, problem.update.out, token);
  });
}

void run(const Target& target, const hyper::CollapseProblem& problem) {
  const FloatKernels& isa = kernels(target.options.backend).floats;
  if (problem.has_update()) run(target, PostProblem{problem.streams, problem.update});
  const MatrixView current = problem.current_streams();
  const int64_t floats = current.columns + problem.width();
  for_each_row(target.context, problem.tokens(), floats, [&](int64_t token, float* streams) {
    float* row = streams + current.columns;
    isa.load_row(current, token, false, streams);
    collapse_token(isa, problem, token, streams, row);
    if (problem.has_norm()) normalize_token(isa, problem, token, row, streams);
  });
  if (problem.has_fp8())
    run(target, Fp8Problem{read_only(problem.input.x), problem.input.fp8, kInputRule});
}

}  // namespace blockscale::cpu
