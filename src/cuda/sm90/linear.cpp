#include "cuda/sm90/linear.h"

#include <algorithm>
#include <mutex>

#include "cuda/runtime/launch.h"
#include "cuda/runtime/tensor_map.h"
#include "cuda/sm90/kernels.h"

namespace blockscale::gpu::sm90 {
namespace {

// A kernel is loaded, and allowed its shared memory, at its first use on a device.
const Kernel& prepared_kernel(const Stream& stream, Format format, int tile) {
  static std::array<std::array<std::array<std::once_flag, plan::kTiles.size()>, 2>, kMaxDevices>
      prepared;
  const Kernel& kernel = (format == Format::kNvfp4 ? nvfp4_kernels() : mxfp4_kernels()).at(tile);
  std::call_once(prepared.at(stream.device()).at(static_cast<int>(format)).at(tile), [&] {
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(kernel.shared_bytes)),
          "reserving shared memory");
  });
  return kernel;
}

Grid make_grid(const Kernel& kernel, int split, int clusters) {
  return {dim3(split, clusters), kernel.threads, kernel.shared_bytes, split};
}

plan::DeviceFacts query_facts(const Stream& stream) {
  plan::DeviceFacts facts{};
  for (int blocks = 1; blocks <= 2; ++blocks) {
    const auto* tile = std::ranges::find(plan::kTiles, blocks, &plan::Tile::blocks_per_sm);
    const Kernel& kernel =
        prepared_kernel(stream, Format::kNvfp4, static_cast<int>(tile - plan::kTiles.begin()));
    for (int split = 1; split <= plan::kMaxSplit; ++split) {
      facts.clusters.at(blocks - 1).at(split - 1) =
          resident_clusters(kernel.function, make_grid(kernel, split, 1));
    }
  }
  return facts;
}

}  // namespace

const plan::DeviceFacts& device_facts(const Stream& stream) {
  static std::array<std::once_flag, kMaxDevices> queried;
  static std::array<plan::DeviceFacts, kMaxDevices> facts;
  const int device = stream.device();
  std::call_once(queried.at(device), [&] { facts.at(device) = query_facts(stream); });
  return facts.at(device);
}

void linear(const Stream& stream, const MatrixView& x, const PackedView& weight,
            const Epilogue& epilogue, const plan::LinearPlan& plan) {
  const plan::Tile& tile = plan::kTiles.at(plan.tile);
  GemmParams params{
      .x = matrix_map(x, plan.schedule.tile_tokens),
      .weights = slab_map(weight, tile.rows() / slab::kRows, tile.stage_k / slab::kUnitK),
      .out = plan.staged ? matrix_map(read_only(epilogue.out), plan.schedule.tile_tokens)
                         : CUtensorMap{},
      .footer = slab::footer(weight),
      .epilogue = epilogue,
      .schedule = plan.schedule,
      .exchange = {tile.warps(), plan.schedule.split},
      .staged = plan.staged,
      .prefetch_stages = plan.prefetch_stages};
  const Kernel& kernel = prepared_kernel(stream, weight.format, plan.tile);
  void* argument = &params;
  launch_untyped(stream, kernel.function,
                 make_grid(kernel, plan.schedule.split, plan.schedule.clusters), &argument);
}

}  // namespace blockscale::gpu::sm90
