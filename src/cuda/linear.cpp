// Prepares x and picks the GEMM kernel.
#include "cuda/sm90/linear.h"

#include "core/slab_layout.h"
#include "cuda/backend.h"
#include "cuda/common/widen.h"
#include "cuda/runtime/scratch.h"
#include "cuda/sm80/linear.h"

namespace blockscale::gpu {
namespace {

// Whether TMA can address the matrix as it is.
template <Access kAccess>
bool suits_tma(const BasicMatrixView<kAccess>& matrix) {
  constexpr int64_t kMaxStride = int64_t{1} << 38;
  return element_bytes(matrix.dtype) == 2 && rows_are_aligned(matrix, 16) &&
         (matrix.rows == 1 ||
          (matrix.row_stride >= matrix.columns && matrix.row_stride < kMaxStride));
}

void multiply(const Stream& stream, const Options& options, const MatrixView& x,
              const QuantizedView& weight, Epilogue epilogue) {
  epilogue.weight_scales = weight.global_scale;
  sm80::linear(stream, x, weight, epilogue, options.num_sms);
}

void multiply(const Stream& stream, const Options& options, const MatrixView& x,
              const PackedView& weight, Epilogue epilogue) {
  epilogue.weight_scales = slab::global_scales(weight);
  if (options.backend == Backend::kPortable || stream.info().compute_capability != 90 ||
      x.columns == 0) {
    sm80::linear(stream, x, weight, epilogue, options.num_sms);
    return;
  }
  const int64_t part =
      epilogue.out.dtype == DType::kFloat32 ? plan::float32_part_columns(x.columns) : x.columns;
  for (int64_t first = 0; first < x.columns; first += part) {
    const plan::LinearShape shape{
        .tokens = x.rows,
        .rows = weight.rows,
        .columns = smaller(part, x.columns - first),
        .can_stage = suits_tma(epilogue.out) && weight.rows % 8 == 0,
        .batch_invariant = options.batch_invariant,
        .max_blocks = options.num_sms < stream.info().sms ? options.num_sms : 0};
    plan::LinearPlan plan = plan::plan_linear(shape, sm90::device_facts(stream));
    plan.schedule.first_column = static_cast<int>(first);
    sm90::linear(stream, x, weight, epilogue, plan);
    epilogue.bias = {};
  }
}

}  // namespace

bool is_built() { return true; }

void linear(const Context& context, const Options& options, const LinearProblem& problem) {
  const Stream stream(context);
  const auto* floats = std::get_if<MatrixView>(&problem.x);
  const bool is_ready = floats != nullptr && floats->dtype == DType::kBFloat16 &&
                        suits_tma(*floats) && !problem.out_overlaps_x;
  const Scratch scratch(context, stream, is_ready ? 0 : problem.tokens * problem.columns * 2);
  const MatrixView x = is_ready ? *floats
                                : MatrixView{scratch.as<void>(), DType::kBFloat16, problem.tokens,
                                             problem.columns, problem.columns};
  if (scratch.as<void>() != nullptr) {
    std::visit([&](const auto& source) { widen(stream, source, scratch.as<void>()); }, problem.x);
  }
  std::visit([&](const auto& weight) { multiply(stream, options, x, weight, problem.epilogue); },
             problem.weight);
}

}  // namespace blockscale::gpu
