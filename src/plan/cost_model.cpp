#include "plan/cost_model.h"

#include <cmath>

namespace blockscale::plan {
namespace {

// The larger of two limits, and somewhat more when they are close.
double soft_max(double a, double b) {
  const double sum = a * a * a * a + b * b * b * b;
  return std::sqrt(std::sqrt(sum));
}

constexpr int kFirstTokenSlabTile = kFp8Tiles.size() - kTokenSlabTiles;

// As fit_cost_model prints them. The last ones are the token slabs' stages.
// NOLINTBEGIN(modernize-use-std-numbers): a fitted number may lie near any constant
constexpr CostModel kBf16 = {1758,  389.2, 358.2,   21.66,     0.2595,    20.61,    0.2069,
                             95.85, 29.09, 0.04071, 0.0001417, 5.383e-05, 0.006326, 458.7,
                             2.34,  2.739, 0.6387,  0.2622,    0.03285,   0.03131};
constexpr CostModel kMxfp4Fp8 = {1323,      1034,   793.3, 16.79,  0.2064,    0.0001829,
                                 0.09441,   102,    50.2,  0.1412, 0.0002596, 8.068e-05,
                                 7.329e-07, 582.4,  2.738, 2.452,  103.8,     1.392e-13,
                                 0.04552,   0.2716, 76.58, 0.6501};
constexpr std::array<double, kTokenSlabTiles> kStages = {172.3, 187.8, 307.6, 437.8,
                                                         596.7, 433.6, 563};
constexpr CostModel kFp8 = {1375,  1198,   1065,    13.27,     0.1747,   3.698,     0.1537,
                            14.62, 52.73,  0.09995, 0.0003281, 7.93e-05, 0.001457,  13.04,
                            3.349, 2.782,  243.9,   4.23,      0.05251,  6.485e-07, 119.7,
                            1,     0.5727, 1.009,   0.2344,    kStages};
constexpr CostModel kPlain = {1136,     672,       1338,      27.62, 0.2221,    30.32,
                              0.1527,   44.74,     1.895e-14, 0.198, 0.0003344, 7.13e-05,
                              0.009405, 90.24,     3.146,     6.096, 1.447e-12, 38.71,
                              0.03552,  9.612e-08, 0,         1,     1,         0.9467};
constexpr CostModel kRowFp8 = {1564,     1265,   1128,  10.85,  0.2085,    0.1118,
                               0.2434,   0.1335, 60.37, 0.0878, 0.0002566, 6.665e-05,
                               0.009889, 61.94,  3.994, 0.3174, 455.9,     1.702e-05,
                               0.06196,  0.6489, 106.2, 1,      1,         0.9282};
constexpr CostModel kFineFp8 = {402.6,   2971,  2274,  0.003195, 0.3455,    6.526,
                                0.5592,  111.2, 87.69, 0.07142,  0.0003116, 9.414e-09,
                                0.01356, 847.8, 4.107, 2.851,    800.1,     2.417e-08,
                                0.01959, 1.374, 97.95, 1,        1,         0.9285};
constexpr CostModel kWidened = {870.6,   2590,   1164,  28.31,    0.2755,    4.222,
                                0.1706,  152.7,  71.85, 0.1637,   0.0002996, 5.861e-05,
                                0.01025, 1133,   2.003, 7.61e-13, 485.3,     8.951,
                                0.04239, 0.6919, 200.9, 1,        1,         0.9568};
// NOLINTEND(modernize-use-std-numbers)

}  // namespace

const CostModel& cost_model(Pairing pairing) {
  if (pairing == Pairing::kFp8Fp8) return kFp8;
  if (pairing == Pairing::kRowFp8Fp8) return kRowFp8;
  if (pairing == Pairing::kFineFp8Fp8) return kFineFp8;
  if (pairing == Pairing::kFp8Bf16) return kWidened;
  if (pairing == Pairing::kBf16Bf16) return kPlain;
  return pairing == Pairing::kMxfp4Fp8 ? kMxfp4Fp8 : kBf16;
}

double CostModel::nanoseconds(const LinearShape& shape, const DeviceFacts& device,
                              const LinearPlan& plan) const {
  const Tile& size = tiles(shape.pairing)[plan.tile];
  const Schedule& schedule = plan.schedule;
  const int split = schedule.split;
  const int clusters = smaller(schedule.clusters, plan.likely_tiles());
  const int spread_clusters = smaller(clusters, device.clusters[0].at(split - 1));
  const double rounds = ceil_div(plan.likely_tiles(), clusters);
  const double busy = smaller(1.0, 1.0 * clusters * split / device.clusters[0][0]);
  double tiles_per_sm = ceil_div(plan.likely_tiles(), larger(spread_clusters, 1));
  if (size.blocks_per_sm == 2 && split > 2 && tiles_per_sm == 1) tiles_per_sm += collision * busy;

  const double stages = ceil_div(schedule.stages, split);
  const double steps = size.stage_k / 16.0;  // in a stage
  const int slabs = size.warpgroups * size.slabs;
  const bool has_token_slabs = size.form == Form::kTokenSlabs;
  const double width = size.width() * (shape.has_coarse_scales ? coarse_scales_step : 1);
  const double scales = size.slabs * size.stage_k / (shape.has_coarse_scales ? 512.0 : 128.0);
  const double step = soft_max(decode_step, tensor_step_per_width * width * (1 + crowding * busy));
  const double lone = soft_max(lone_step, lone_step_per_width * width);
  const double each_stage =
      has_token_slabs ? rounds * token_slab_stages.at(plan.tile - kFirstTokenSlabTile) *
                            (1 + token_slab_crowding * busy)
                      : larger(tiles_per_sm * (slabs * step * steps + stage),
                               rounds * (size.slabs * lone * steps + lone_stage + scales * scale));
  const double compute = stages * each_stage;

  const double weight_size = is_packed(shape.pairing) ? 0.55 : weight_bits(shape.pairing) / 8.0;
  const double x_size = has_fp8_input(shape.pairing) ? 1 : 2;
  const double columns = static_cast<double>(shape.columns) * plan.segments;
  const double weight_bytes = static_cast<double>(shape.rows) * columns * weight_size;
  const double x_bytes = static_cast<double>(shape.expected_tokens) * columns * x_size;
  const double sm_bytes = tiles_per_sm * stages * size.stage_k *
                          (size.rows() * weight_size + schedule.tiling.tile_tokens * x_size);
  const double cache_bytes = weight_bytes * plan.token_tiles + x_bytes * schedule.tiling.row_tiles;
  const bool is_one_line = !is_packed(shape.pairing) && size.stage_k * weight_size == 128;
  const double memory =
      (weight_bytes + x_bytes) * memory_byte * (is_one_line ? one_line_memory : 1);
  const double loads = soft_max(soft_max(memory, cache_bytes * cache_byte), sm_bytes * sm_byte);

  double ending = tile + size.width() * slabs * (has_token_slabs ? token_slab_stores : 1) *
                             (plan.staged ? store_per_width : direct_store_per_width);
  if (split > 1) {
    ending += exchange + split * exchange_per_rank +
              Exchange{size.warps(), split}.slots_of(0) * size.warp_sum_bytes() * exchange_byte;
  }
  const double start = size.blocks_per_sm == 1 ? late_start : (tiles_per_sm >= 2 ? full_sm : 0);
  return launch + start + soft_max(compute, loads) + rounds * ending;
}

}  // namespace blockscale::plan
