#include "cuda/gemm/sm90/linear.h"

#include <algorithm>
#include <mutex>

#include "cuda/gemm/sm90/params.h"
#include "cuda/runtime/launch.h"
#include "cuda/runtime/tensor_map.h"

namespace blockscale::gpu::sm90 {
namespace {

using plan::Pairing;

std::size_t lone_shared_bytes(const Kernel& kernel) {
  constexpr std::size_t kOverHalfAnSm = std::size_t{116} << 10;
  return std::max(kernel.shared_bytes, kOverHalfAnSm);
}

const Kernel& kernel_of(Pairing pairing, int tile) {
  static constexpr std::array kTables = {
      kernels<Pairing::kNvfp4Bf16>,  kernels<Pairing::kMxfp4Bf16>, kernels<Pairing::kMxfp4Fp8>,
      kernels<Pairing::kFp8Fp8>,     kernels<Pairing::kBf16Bf16>,  kernels<Pairing::kRowFp8Fp8>,
      kernels<Pairing::kFineFp8Fp8>, kernels<Pairing::kFp8Bf16>};
  static_assert(kTables.size() == plan::kPairingCount);
  return kTables.at(static_cast<int>(pairing))()[tile];
}

Grid make_grid(const Kernel& kernel, int split, int clusters) {
  return {dim3(split, clusters), kernel.threads, kernel.shared_bytes, split};
}

plan::DeviceFacts query_facts(const Stream& stream) {
  plan::DeviceFacts facts{};
  for (int blocks = 1; blocks <= 2; ++blocks) {
    const auto* tile = std::ranges::find(plan::kBf16Tiles, blocks, &plan::Tile::blocks_per_sm);
    const Kernel& kernel =
        kernel_of(Pairing::kNvfp4Bf16, static_cast<int>(tile - plan::kBf16Tiles.begin()));
    for (int split = 1; split <= plan::kMaxSplit; ++split) {
      facts.clusters.at(blocks - 1).at(split - 1) =
          resident_clusters(stream, kernel.function, make_grid(kernel, split, 1));
    }
  }
  return facts;
}

ByteStack x_stack(const Gemm& gemm) {
  return std::visit(
      [&](const auto& x) { return ByteStack(x, gemm.groups.matrices(), gemm.x_steps.data); },
      gemm.x);
}

ByteStack weight_stack(const Gemm& gemm) {
  if (const auto* plain = std::get_if<MatrixView>(&gemm.weight))
    return {*plain, gemm.groups.count, gemm.weight_steps.data};
  return {std::get<Fp8View>(gemm.weight), gemm.groups.count, gemm.weight_steps.data};
}

ByteStack out_stack(const Gemm& gemm) {
  return {read_only(gemm.epilogue.out), gemm.groups.matrices(), gemm.epilogue.out_step};
}

std::optional<Pairing> find_pairing(const Gemm& gemm) {
  const auto* x = std::get_if<Fp8View>(&gemm.x);
  if (x != nullptr && (x->block_rows != 1 || !x_stack(gemm).suits_tma())) return std::nullopt;
  const bool is_x_fine = x != nullptr && x->block_columns == 32;
  if (const auto* packed = std::get_if<PackedView>(&gemm.weight)) {
    if (is_x_fine || (x != nullptr) != (packed->input_format == InputFormat::kFp8))
      return std::nullopt;
    return plan::pairing_of(*packed);
  }
  if (std::holds_alternative<QuantizedView>(gemm.weight) || !weight_stack(gemm).suits_tma())
    return std::nullopt;
  const auto* weight = std::get_if<Fp8View>(&gemm.weight);
  if (weight == nullptr) return x == nullptr ? std::optional(Pairing::kBf16Bf16) : std::nullopt;
  if (x == nullptr) return Pairing::kFp8Bf16;
  if (is_x_fine || weight->block_columns == 32) return Pairing::kFineFp8Fp8;
  return weight->block_rows == 128 && weight->matrices == 1 ? Pairing::kFp8Fp8
                                                            : Pairing::kRowFp8Fp8;
}

ScaleGrid scale_grid(const Fp8View& view, const Steps& steps) {
  const int bytes = scale_bytes(view);
  return {static_cast<const char*>(view.scales),
          view.scale_type,
          steps.scales * bytes,
          view.scale_row_stride * bytes,
          view.scale_column_stride * bytes,
          bytes == 4 && view.scale_column_stride == 1 && is_aligned(view.scales, 16) &&
              (steps.scales | view.scale_row_stride) % 4 == 0};
}

// The results of many full groups fill the L2. FP8 rows marked for eviction would then lose their
// second line before it is used.
int streaming_tokens(const Gemm& gemm, Pairing pairing, const plan::LinearPlan& plan) {
  if (plan.token_tiles > 1) return 0;
  const bool may_crowd = pairing == Pairing::kFp8Fp8 && gemm.groups.kind != Grouping::kBatched;
  return may_crowd ? 2 * kFewTokens : plan.schedule.tiling.tile_tokens;
}

void describe_x(const Gemm& gemm, Fetch fetch, GemmParams& params) {
  const ByteStack stack = x_stack(gemm);
  params.x = matrix_map(stack, params.schedule.tiling.tile_tokens, fetch);
  if (stack.element_bytes == 1 && gemm.groups.kind != Grouping::kBatched &&
      params.schedule.tiling.tile_tokens > kFewTokens) {
    params.few_x = matrix_map(stack, kFewTokens, fetch);
    params.few_tokens = kFewTokens;
  }
  params.x_stacked = stack.matrices > 1 ? 1 : 0;
  if (const auto* x = std::get_if<Fp8View>(&gemm.x)) {
    params.x_scales = scale_grid(*x, gemm.x_steps);
    params.scale_shift = column_shift(*x);
    params.scale_columns = static_cast<int>(ceil_div(x->columns, x->block_columns));
  }
}

void describe_weights(const Gemm& gemm, Pairing pairing, const plan::Tile& tile, Fetch fetch,
                      GemmParams& params) {
  const int64_t step = gemm.weight_steps.data;
  params.weights_stacked = step != 0 ? 1 : 0;
  if (const auto* packed = std::get_if<PackedView>(&gemm.weight)) {
    params.weights = slab_map(*packed, gemm.groups.count, step, tile.rows() / slab::kRows,
                              tile.stage_k / slab::kUnitK);
    params.footer = reinterpret_cast<const char*>(slab::footer(*packed));
    params.footer_step = step;
  } else {
    params.weights =
        matrix_map(weight_stack(gemm), tile.rows(), fetch, plan::stage_parts(pairing, tile) == 2);
    if (params.few_tokens > 0 && tile.form == plan::Form::kTokenSlabs)
      params.few_weights = matrix_map(weight_stack(gemm), tile.rows(), Fetch::kTwoLines);
    if (const auto* fp8 = std::get_if<Fp8View>(&gemm.weight)) {
      params.weight_scales = scale_grid(*fp8, gemm.weight_steps);
      params.fp8_weight = *fp8;
    }
  }
}

GemmParams make_params(const Gemm& gemm, Pairing pairing, const plan::LinearPlan& plan) {
  const plan::Tile& tile = plan::tiles(pairing)[plan.tile];
  GemmParams params{.epilogue = gemm.epilogue,
                    .groups = gemm.groups,
                    .schedule = plan.schedule,
                    .exchange = {tile.warps(), plan.schedule.split},
                    .staged = plan.staged,
                    .reads_weights_once = plan.token_tiles == 1,
                    .streaming_tokens = streaming_tokens(gemm, pairing, plan),
                    .prefetch_stages = gemm.overlap.joins_prior ? 0 : plan.prefetch_stages,
                    .joins_prior = gemm.overlap.joins_prior,
                    .leads_next = gemm.overlap.leads_next,
                    .most_tiles = static_cast<int>(
                        most_token_tiles(gemm.groups, plan.schedule.tiling.tile_tokens) *
                        plan.schedule.tiling.row_tiles)};
  const bool is_memory_bound = gemm.groups.kind != Grouping::kBatched && params.reads_weights_once;
  const Fetch fetch =
      tile.form == plan::Form::kTokenSlabs && !is_memory_bound ? Fetch::kOneLine : Fetch::kTwoLines;
  describe_x(gemm, fetch, params);
  describe_weights(gemm, pairing, tile, fetch, params);
  if (plan.staged) {
    const bool by_warps = tile.form == plan::Form::kTokenSlabs;
    params.out = matrix_map(out_stack(gemm), by_warps ? 16 : plan.schedule.tiling.tile_tokens);
    params.out_stacked = gemm.groups.is_stacked() ? 1 : 0;
  }
  return params;
}

}  // namespace

const plan::DeviceFacts& device_facts(const Stream& stream) {
  static std::array<std::once_flag, kMaxDevices> queried;
  static std::array<plan::DeviceFacts, kMaxDevices> facts;
  const int device = stream.device();
  std::call_once(queried.at(device), [&] { facts.at(device) = query_facts(stream); });
  return facts.at(device);
}

std::optional<plan::LinearShape> tuned_shape(const Gemm& gemm) {
  const ByteStack x = x_stack(gemm);
  const std::optional<Pairing> pairing = find_pairing(gemm);
  if (!pairing || x.columns == 0) return std::nullopt;
  const int64_t rows = gemm.epilogue.out.columns;
  const auto* fp8 = std::get_if<Fp8View>(&gemm.x);
  return plan::LinearShape{
      .tokens = x.rows,
      .rows = rows,
      .columns = x.columns,
      .can_stage = out_stack(gemm).suits_tma() && rows % 8 == 0,
      .batch_invariant = false,
      .max_blocks = 0,
      .pairing = *pairing,
      .has_coarse_scales = fp8 != nullptr && fp8->block_columns == kCoarseColumns,
      .grouping = gemm.groups.kind,
      .groups = gemm.groups.count,
      .expected_tokens = gemm.groups.expected_tokens};
}

void linear(const Stream& stream, const Gemm& gemm, Pairing pairing, const plan::LinearPlan& plan) {
  GemmParams params = make_params(gemm, pairing, plan);
  const Kernel& kernel = kernel_of(pairing, plan.tile);
  Grid grid = make_grid(kernel, plan.schedule.split, plan.schedule.clusters);
  if (plan.keeps_blocks_apart) grid.shared_bytes = lone_shared_bytes(kernel);
  void* argument = &params;
  launch_untyped(stream, kernel.function, grid, &argument);
}

bool try_combining(const Stream& stream, const Gemm& gemm, const plan::LinearShape& shape,
                   RoutedTerms terms) {
  if (shape.pairing != Pairing::kFp8Fp8 || gemm.epilogue.out.dtype != DType::kBFloat16 ||
      terms.weights.columns > RoutedTerms::kMostSlots)
    return false;
  // With a single round of tiles, the combine's own launch is as fast.
  const std::optional<plan::LinearPlan> plan =
      plan::make_plan(shape, device_facts(stream), kCombiningTile, 1);
  if (!plan || !plan->staged || plan->likely_tiles() < 2 * plan->schedule.clusters) return false;
  GemmParams params = make_params(gemm, shape.pairing, *plan);
  std::array<void*, 2> arguments = {&params, &terms};
  const Kernel kernel = combining_kernel();
  launch_untyped(stream, kernel.function, make_grid(kernel, 1, plan->schedule.clusters),
                 arguments.data());
  return true;
}

}  // namespace blockscale::gpu::sm90
