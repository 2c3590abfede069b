#include "cuda/moe/sm90/experts.h"

#include "cuda/moe/sm90/params.h"
#include "cuda/runtime/launch.h"
#include "cuda/runtime/tensor_map.h"

namespace blockscale::gpu::sm90 {
namespace {

using plan::Pairing;

// A slab may have only one block of scales for the first rows of its pairs, and one for the second.
bool suits_kernel(const Fp8View& weight, const Steps& steps, int64_t count, GateUpOrder order) {
  const bool has_whole_slabs = order == GateUpOrder::kInterleaved || weight.rows % slab::kRows == 0;
  return has_whole_slabs && weight.matrices == 1 && weight.block_rows == plan::kExpertBlockK &&
         weight.columns <= int64_t{plan::kMostFp8ExpertBlocks} * plan::kExpertBlockK &&
         ByteStack(weight, count, steps.data).suits_tma();
}

std::optional<Pairing> find_pairing(const Projection& projection, int64_t count,
                                    GateUpOrder order) {
  const bool is_fp8 = projection.activations == Activations::kFp8;
  if (const auto* fp8 = std::get_if<Fp8View>(&projection.weight)) {
    if (!is_fp8 || !suits_kernel(*fp8, projection.steps, count, order)) return std::nullopt;
    return Pairing::kFp8Fp8;
  }
  const auto* packed = std::get_if<PackedView>(&projection.weight);
  if (packed == nullptr || order != GateUpOrder::kInterleaved ||
      is_fp8 != (packed->input_format == InputFormat::kFp8))
    return std::nullopt;
  return plan::pairing_of(*packed);
}

Kernel kernel_of(const plan::ExpertKernel& choice) {
  if (choice.has_fp8_weights()) {
    return choice.has_block_scales ? expert_kernel<Pairing::kFp8Fp8, true>(choice.breadth)
                                   : expert_kernel<Pairing::kFp8Fp8, false>(choice.breadth);
  }
  static constexpr std::array kMakers = {
      expert_kernel<Pairing::kNvfp4Bf16, false>, expert_kernel<Pairing::kMxfp4Bf16, false>,
      expert_kernel<Pairing::kMxfp4Fp8, false>, expert_kernel<Pairing::kMxfp4Fp8, true>};
  const int number = static_cast<int>(choice.pairing) + (choice.has_block_scales ? 1 : 0);
  return kMakers.at(number)(choice.breadth);
}

void set_weights(ExpertParams& params, const Projection& projection, int64_t count,
                 GateUpOrder order) {
  const Steps& steps = projection.steps;
  if (const auto* fp8 = std::get_if<Fp8View>(&projection.weight)) {
    params.weights.slabs = static_cast<int>(ceil_div(fp8->rows, slab::kRows));
    params.fp8 = {
        row_pair_stack_map(ByteStack(*fp8, count, steps.data), order == GateUpOrder::kHalves), *fp8,
        steps, order};
  } else {
    params.weights = describe_weights(std::get<PackedView>(projection.weight), steps.data);
  }
}

// `weight_rows` are those that cover the columns of `out`.
ExpertParams make_params(const ExpertLaunch& launch, const plan::ExpertKernel& kernel,
                         const StagedRows& x, const MutableMatrixView& out, int64_t weight_rows) {
  const int64_t rows = launch.problem.source.rows();
  const auto map = [&](int box_rows, int blocks) {
    return row_octet_map(x.data, rows + ExpertWorkspace::kSpareRows, x.row_bytes(), box_rows,
                         blocks * kernel.block_row_bytes());
  };
  ExpertParams params{};
  for (int shift = 0; shift < kernel.splits(); ++shift)
    params.boxes[shift] = map(kernel.row_step(), 1 << shift);
  if (!kernel.is_narrow()) params.boxes[1] = map(kLongBoxRows, 1);
  params.summary = launch.buffers.plan.summary;
  params.tiles = launch.buffers.plan.tiles;
  params.last_tile = static_cast<int>(rows) - 1;
  params.shape = {.slabs = static_cast<int>(ceil_div(weight_rows, slab::kRows)),
                  .units = ceil_div(x.columns, slab::kUnitK),
                  .blocks = usable_sms(launch.stream, launch.options),
                  .may_split = !launch.options.batch_invariant};
  params.row_scales = x.scales;
  params.block_scales = x.block_scales;
  params.scale_blocks = x.blocks();
  params.out = static_cast<uint16_t*>(out.data);
  params.out_stride = out.row_stride;
  params.out_columns = static_cast<int>(out.columns);
  return params;
}

void run(const Stream& stream, const Kernel& kernel, ExpertParams& params) {
  void* argument = &params;
  launch_untyped(stream, kernel.function,
                 {dim3(params.shape.blocks), kernel.threads, kernel.shared_bytes}, &argument);
}

}  // namespace

std::optional<ExpertKernels> choose_kernels(const MoeProblem& problem) {
  const Experts& experts = problem.experts;
  const auto gate_up = find_pairing(experts.gate_up, experts.count, experts.weight_order);
  const auto down = find_pairing(experts.down, experts.count, GateUpOrder::kInterleaved);
  // The kernel for FP8 weights always rounds its sums.
  if (!gate_up || !down || (gate_up == Pairing::kFp8Fp8 && sum_type(experts) != DType::kBFloat16))
    return std::nullopt;
  const auto* x = std::get_if<Fp8View>(&problem.x);
  const bool has_block_scales = x != nullptr && plan::has_fp8_input(*gate_up);
  if (has_block_scales && x->block_columns != plan::kExpertBlockK) return std::nullopt;
  const plan::Breadth breadth = plan::choose_breadth(problem.source.expected_rows);
  return ExpertKernels{{*gate_up, has_block_scales, breadth}, {*down, false, breadth}};
}

void ExpertLaunch::gate_up(const plan::ExpertKernel& kernel, const ListedRows* listed) const {
  MutableMatrixView out = buffers.sums;
  out.columns = out.row_stride;
  const Experts& experts = problem.experts;
  ExpertParams params =
      make_params(*this, kernel, buffers.x, out, problem.sum_columns(out.columns));
  set_weights(params, experts.gate_up, experts.count, experts.weight_order);
  params.activates = true;
  params.activation_kind = experts.activation_kind;
  params.row_pairs = static_cast<int>(problem.sum_columns(problem.width) / 2);
  params.activation = experts.activation;
  params.bias = experts.gate_up.bias;
  params.bias_order = experts.bias_order;
  if (listed != nullptr) {
    params.x = listed->x.data;
    params.last_token = problem.source.tokens - 1;
    params.row_tokens = listed->tokens;
  }
  run(stream, listed != nullptr ? picking_expert_kernel() : kernel_of(kernel), params);
}

void ExpertLaunch::down(const plan::ExpertKernel& kernel, const MutableMatrixView& out,
                        int64_t step) const {
  ExpertParams params = make_params(*this, kernel, buffers.h, out, out.columns);
  set_weights(params, problem.experts.down, problem.experts.count, GateUpOrder::kInterleaved);
  params.out_step = step;
  // The first product lets later kernels start only once all before it have ended.
  params.is_sorted_early = true;
  run(stream, kernel_of(kernel), params);
}

}  // namespace blockscale::gpu::sm90
