// The portable GEMM for packed FP4 weights and bfloat16 x, on mma.sync and cp.async.
//
// Tile: one of plan::kPortableTiles. With few tokens, a block's warps divide K, and add up their
// sums through shared memory in a fixed order. Weight bytes bound the kernel up to about 16 tokens,
// and tensor cores from 128.
#include <utility>

#include "cuda/gemm/sm80/packed.h"
#include "cuda/gemm/sm80/packed_tile.cuh"
#include "cuda/gemm/tile_walk.cuh"
#include "cuda/runtime/launch.h"
#include "plan/linear_plan.h"

namespace blockscale::gpu::sm80 {
namespace {

// Ampere's tensor cores add in shorter runs than Hopper's, so they truncate more often.
constexpr int kFloat32Columns = 2048;

template <class C>
__device__ __forceinline__ int owner_of(PackedWarp<C> me, int band) {
  return (me.piece * C::kBands + band) % C::kParts;
}

template <class C>
__device__ __forceinline__ void send_sums(PackedStorage<C>& shared, PackedWarp<C> me,
                                          const typename C::Sums& sums) {
  BS_UNROLL
  for (int band = 0; band < C::kBands; ++band) {
    const int owner = owner_of(me, band);
    if (owner == me.part) continue;
    auto& slot = shared.inbox[me.piece * C::kBands + band][me.part - (me.part > owner ? 1 : 0)];
    BS_UNROLL
    for (int j = 0; j < C::kOctets; ++j) {
      const float* quad = sums[band][j];
      slot[j][me.lane] = {quad[0], quad[1], quad[2], quad[3]};
    }
  }
}

// Two neighbours in a row of the output, of which the second may not exist.
__device__ __noinline__ void store_unusual_pair(const PackedParams& params, int64_t at,
                                                bool has_second, float first, float second) {
  const MutableMatrixView& out = params.epilogue.out;
  for (int r = 0; r < (has_second ? 2 : 1); ++r) {
    const float value = r == 0 ? first : second;
    if (params.adds) {
      add_if(true, static_cast<float*>(out.data) + at + r, value);
    } else {
      store(out, 0, at + r, value);
    }
  }
}

// sums[j][2 * r + t] is for token 8 * j + 2 * (lane % 4) + t and row 2 * (lane / 4) + r.
template <class C>
__device__ __forceinline__ void store_band(const PackedParams& params,
                                           const PackedStorage<C>& shared, const Work& work,
                                           PackedWarp<C> me, int band,
                                           const float (&sums)[C::kOctets][4]) {
  const Epilogue& epilogue = params.epilogue;
  const MutableMatrixView& out = epilogue.out;
  const int row = me.row + band * 16 + me.lane / 4 * 2;
  const int token = me.token + me.lane % 4 * 2;
  const int rows = static_cast<int>(out.columns) - work.row - row;
  const int tokens = rows > 0 ? work.tokens - token : 0;
  const RowTerms terms[2] = {shared.terms[row], shared.terms[row + 1]};
  const auto for_each_pair = [&](auto write) {
    int64_t at =
        work.group * epilogue.out_step + (work.token + token) * out.row_stride + work.row + row;
    BS_UNROLL
    for (int i = 0; i < C::kOctets * 2; ++i) {
      const int later = i / 2 * 8 + i % 2;
      const float scale = shared.token_scales[token + later];
      write(later < tokens, at, finish(sums[i / 2][i % 2] * scale, terms[0]),
            finish(sums[i / 2][i % 2 + 2] * scale, terms[1]));
      at += i % 2 == 0 ? out.row_stride : 7 * out.row_stride;
    }
  };
  if (params.stores_bf16_pairs) {
    for_each_pair([&](bool exists, int64_t at, float first, float second) {
      store_if(exists, static_cast<uint16_t*>(out.data) + at, bf16_pair(first, second));
    });
  } else {
    for_each_pair([&](bool exists, int64_t at, float first, float second) {
      if (exists) store_unusual_pair(params, at, rows > 1, first, second);
    });
  }
}

template <class C>
__device__ __forceinline__ void finish_tile(const PackedParams& params, PackedStorage<C>& shared,
                                            const Work& work, typename C::Sums& sums) {
  const PackedWarp<C> me;
  if constexpr (C::kParts > 1) {
    __syncthreads();
    send_sums(shared, me, sums);
  }
  __syncthreads();
  BS_UNROLL
  for (int band = 0; band < C::kBands; ++band) {
    if (owner_of(me, band) != me.part) continue;
    BS_UNROLL
    for (int n = 0; n < (C::kParts - 1) * C::kOctets; ++n) {
      const float4 part =
          shared.inbox[me.piece * C::kBands + band][n / C::kOctets][n % C::kOctets][me.lane];
      float* quad = sums[band][n % C::kOctets];
      quad[0] += part.x, quad[1] += part.y, quad[2] += part.z, quad[3] += part.w;
    }
    store_band(params, shared, work, me, band, sums[band]);
  }
  __syncthreads();
}

template <class C>
__device__ __forceinline__ void run_tile(const PackedParams& params, PackedStorage<C>& shared,
                                         const Work& work) {
  StageLoader<C> loader(params, work);
  const bool is_extreme =
      C::Unit::Traits::kMayBeExtreme &&
      reinterpret_cast<const slab::Footer*>(params.footer + work.group * params.weight_step)
              ->is_extreme != 0;
  start_stages(shared, loader);
  const int row = work.row + static_cast<int>(threadIdx.x) % C::kRows;
  const Epilogue epilogue = of_group(params.epilogue, work.group);
  const RawRowTerms raw =
      fetch_row_terms(epilogue, smaller(row, static_cast<int>(epilogue.out.columns) - 1));
  const float token_scale =
      load(epilogue.token_scales, work.token + smaller<int>(threadIdx.x, work.tokens - 1));
  const int stages = ceil_div(params.columns, C::kStageK);
  typename C::Sums sums = {};
  if (is_extreme) {
    multiply_stages<true>(shared, loader, stages, sums);
  } else {
    multiply_stages<false>(shared, loader, stages, sums);
  }
  if (threadIdx.x < C::kRows)
    shared.terms[threadIdx.x] = row_terms(params.epilogue, raw, slab::decode_factor(is_extreme));
  if (threadIdx.x < C::kTokens) shared.token_scales[threadIdx.x] = token_scale;
  finish_tile(params, shared, work, sums);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    packed_gemm_kernel(const __grid_constant__ PackedParams params) {
  extern __shared__ __align__(128) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<PackedStorage<C>*>(shared_bytes);
  static_assert(sizeof shared <= 99 * 1024);
  if (C::kTokens <= 32 && params.groups.kind == Grouping::kBatched) {
    StageLoader<C>(params, params.tiling.batched_work(params.groups, blockIdx.x))
        .prefetch(C::kStages);
  }
  wait_for_prior_kernel();
  allow_next_kernel();
  TileWalk walk(params.groups, params.tiling);
  walk.touch_index();
  for (int index = blockIdx.x;; index += gridDim.x) {
    const Work work = walk.find(index);
    if (work.tokens == 0) return;
    run_tile(params, shared, work);
  }
}

template <class C>
void launch_tile(const Stream& stream, const PackedParams& params, int blocks) {
  launch(stream, packed_gemm_kernel<C>, {dim3(blocks), C::kThreads, sizeof(PackedStorage<C>)},
         params);
}

template <Format kFormat, int... kTileIndices>
constexpr auto launchers(std::integer_sequence<int, kTileIndices...>) {
  return std::array{launch_tile<PackedConfig<kFormat, kTileIndices>>...};
}

}  // namespace

bool suits_packed_kernel(const Gemm& gemm) {
  const auto* weight = std::get_if<PackedView>(&gemm.weight);
  const auto* x = std::get_if<MatrixView>(&gemm.x);
  return weight != nullptr && weight->input_format != InputFormat::kFp8 && weight->columns > 0 &&
         x != nullptr && x->row_stride <= kMaxDimension;  // so that its bytes fit in 32 bits
}

void packed_linear(const Stream& stream, const Options& options, const Gemm& gemm) {
  const auto& weight = std::get<PackedView>(gemm.weight);
  const auto& x = std::get<MatrixView>(gemm.x);
  const slab::Layout layout(weight);
  const int64_t part = gemm.needs_parts()
                           ? plan::float32_part_columns(weight.columns, kFloat32Columns)
                           : weight.columns;
  const int sms = usable_sms(stream, options);
  const int tile =
      plan::choose_portable_tile({gemm.groups, weight.rows, part, sms, options.batch_invariant});
  PackedParams params{.x_row_bytes = static_cast<uint32_t>(x.row_stride * 2),
                      .x_step = gemm.x_steps.data * 2,
                      .slab_bytes = layout.units * layout.unit_bytes,
                      .footer = reinterpret_cast<const char*>(slab::footer(weight)),
                      .weight_step = gemm.weight_steps.data,
                      .slabs = static_cast<int>(layout.slabs),
                      .stores_bf16_pairs = has_bf16_pairs(gemm.epilogue),
                      .groups = gemm.groups,
                      .tiling = plan::portable_tiling(plan::kPortableTiles.at(tile),
                                                      gemm.groups.tokens, weight.rows),
                      .epilogue = gemm.epilogue};
  const int64_t blocks = smaller<int64_t>(
      most_token_tiles(gemm.groups, params.tiling.tile_tokens) * params.tiling.row_tiles,
      sms < stream.info().sms ? sms : sms * 32);
  const auto launcher = with_format(weight.format, [&]<class F>(F) {
    return launchers<F::kFormat>(std::make_integer_sequence<int, plan::kPortableTiles.size()>())
        .at(tile);
  });
  for (int64_t first = 0; first < weight.columns; first += part) {
    params.x = static_cast<const char*>(x.data) + first * 2;
    params.units =
        reinterpret_cast<const char*>(weight.bytes) + first / slab::kUnitK * layout.unit_bytes;
    params.columns = static_cast<int>(smaller(part, weight.columns - first));
    launcher(stream, params, static_cast<int>(blocks));
    params.adds = true;
    params.epilogue.bias = {};
  }
}

}  // namespace blockscale::gpu::sm80
