// Times the Hopper GEMM under many plans, for fit_cost_model.
//
// Reads lines of "KIND G M N K CANDIDATES" and times the CANDIDATES plans that the present cost
// model likes best for a batch of G products, each by the faster of two replays of a graph over
// rotating inputs. Each is first compared with the general kernel; the CSV counts the differences
// as errors.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "blockscale/blockscale.h"
#include "cuda/device/elementwise.cuh"
#include "cuda/gemm/sm80/general.h"
#include "cuda/gemm/sm90/linear.h"
#include "plan/cost_model.h"
#include "timing_kinds.h"

namespace blockscale::gpu {
namespace {

constexpr int64_t kRotatedBytes = 400 << 20;

struct Block {
  int rows;
  int columns;
};
constexpr Block kTokenBlock = {1, 128};

void must(cudaError_t status) { check(status, "tuning"); }

template <class T>
T* allocate(int64_t count) {
  T* data = nullptr;
  must(cudaMalloc(&data, count * sizeof(T)));
  return data;
}

// Near normal, since the tensor cores' clock depends on the data.
__global__ void fill_random(uint16_t* values, int64_t count) {
  begin_kernel();
  for_each_item({count, 1}, [&](int64_t index, int64_t) {
    uint64_t hash = (index + 1) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 31) * 0xBF58476D1CE4E5B9;
    hash = (hash ^ hash >> 29) * 0x94D049BB133111EB;
    float sum = 0;
    for (int i = 0; i < 4; ++i) sum += static_cast<float>(hash >> 16 * i & 0xFFFF);
    values[index] = float_to_bf16((sum - 131070) / 37837);
  });
}

__global__ void count_differences(const uint16_t* got, const uint16_t* expected, int64_t count,
                                  float floor, int* differences) {
  begin_kernel();
  for_each_item({count, 1}, [&](int64_t index, int64_t) {
    const float value = bf16_to_float(expected[index]);
    if (!(fabsf(bf16_to_float(got[index]) - value) <= floor + fabsf(value) / 100))
      atomicAdd(differences, 1);
  });
}

class Tuner {
 public:
  explicit Tuner(const Context& context) : context_(context), stream_(context) {
    launch(stream_, fill_random, flat_grid(kArena / 2), random_, kArena / 2);
    must(cudaEventCreate(&start_));
    must(cudaEventCreate(&stop_));
  }

  void prepare(const plan::LinearShape& shape) {
    shape_ = shape;
    const int64_t tokens = shape.groups * shape.tokens;
    x_bytes_ = round_up(plan::has_fp8_input(shape.pairing) ? fp8_bytes(tokens, kTokenBlock)
                                                           : tokens * shape.columns * 2,
                        256);
    matrix_bytes_ = round_up(weight_bytes(), 256);
    copies_ = static_cast<int>(std::clamp<int64_t>(
        ceil_div(kRotatedBytes, shape.groups * matrix_bytes_ + x_bytes_), 2, 256));
    prepare_weight();
    repeat(weights_, matrix_bytes_, copies_ * shape.groups);
    if (plan::has_fp8_input(shape.pairing)) {
      quantize_fp8(context_, floats(tokens), fp8(inputs_, tokens, kTokenBlock),
                   {.pow2_scales = true});
    } else {
      must(cudaMemcpyAsync(inputs_, random_, x_bytes_, cudaMemcpyDefault, stream_.handle()));
    }
    repeat(inputs_, x_bytes_, copies_);
    sm80::general_linear(stream_, gemm(0, expected_), 0);
  }

  int count_errors(const plan::LinearPlan& plan) {
    const int64_t count = shape_.groups * shape_.tokens * shape_.rows;
    must(cudaMemsetAsync(out_, 0xFF, count * 2, stream_.handle()));
    must(cudaMemsetAsync(errors_, 0, sizeof(int), stream_.handle()));
    sm90::linear(stream_, gemm(0, out_), shape_.pairing, plan);
    // FP8 tensor cores truncate, which shows in a sum that happens to be near zero.
    const float floor = plan::has_fp8_input(shape_.pairing) ? 0.4F : 0.02F;
    launch(stream_, count_differences, flat_grid(count), out_, expected_, count, floor, errors_);
    int errors = 0;
    must(cudaMemcpyAsync(&errors, errors_, sizeof errors, cudaMemcpyDefault, stream_.handle()));
    must(cudaStreamSynchronize(stream_.handle()));
    return errors;
  }

  float microseconds(const plan::LinearPlan& plan) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    must(cudaStreamBeginCapture(stream_.handle(), cudaStreamCaptureModeGlobal));
    for (int copy = 0; copy < copies_; ++copy)
      sm90::linear(stream_, gemm(copy, out_), shape_.pairing, plan);
    must(cudaStreamEndCapture(stream_.handle(), &graph));
    must(cudaGraphInstantiate(&executable, graph));
    // A rest lets the clock recover, which otherwise sinks by 15% over a run of large products.
    std::this_thread::sleep_for(std::chrono::microseconds(
        shape_.groups * shape_.tokens * shape_.rows * shape_.columns * copies_ / 150'000'000));
    std::array<float, 3> times{};
    for (float& time : times) {
      must(cudaEventRecord(start_, stream_.handle()));
      must(cudaGraphLaunch(executable, stream_.handle()));
      must(cudaEventRecord(stop_, stream_.handle()));
      must(cudaEventSynchronize(stop_));
      must(cudaEventElapsedTime(&time, start_, stop_));
    }
    must(cudaGraphExecDestroy(executable));
    must(cudaGraphDestroy(graph));
    return std::min(times[1], times[2]) * 1000 / static_cast<float>(copies_);
  }

  const plan::DeviceFacts& facts() const { return sm90::device_facts(stream_); }

 private:
  static constexpr int64_t kArena = int64_t{2} << 30;

  Format format() const { return plan::packed_format(shape_.pairing); }
  MatrixView floats(int64_t rows) const {
    return {random_, DType::kBFloat16, rows, shape_.columns, shape_.columns};
  }
  MutablePackedView packed(uint8_t* bytes) const {
    return {format(), shape_.rows, shape_.columns, bytes,
            plan::has_fp8_input(shape_.pairing) ? InputFormat::kFp8 : InputFormat::kBf16};
  }

  Block weight_block() const {
    if (shape_.pairing == plan::Pairing::kFineFp8Fp8) return {32, 32};
    return {shape_.pairing == plan::Pairing::kRowFp8Fp8 ? 1 : 128, 128};
  }
  bool has_fp8_weight() const { return plan::weight_bits(shape_.pairing) == 8; }

  // The codes, then the scales.
  int64_t fp8_bytes(int64_t rows, Block block) const {
    return rows * shape_.columns +
           ceil_div(rows, block.rows) * ceil_div(shape_.columns, block.columns) * 4;
  }
  MutableFp8View fp8(uint8_t* bytes, int64_t rows, Block block) const {
    return {.rows = rows,
            .columns = shape_.columns,
            .codes = bytes,
            .code_row_stride = shape_.columns,
            .scales = bytes + rows * shape_.columns,
            .scale_row_stride = ceil_div(shape_.columns, block.columns),
            .block_rows = block.rows,
            .block_columns = block.columns};
  }

  int64_t weight_bytes() const {
    if (has_fp8_weight()) return fp8_bytes(shape_.rows, weight_block());
    if (shape_.pairing == plan::Pairing::kBf16Bf16) return shape_.rows * shape_.columns * 2;
    return packed_bytes(DeviceType::kCuda, format(), shape_.rows, shape_.columns);
  }

  void prepare_weight() const {
    const int64_t rows = shape_.rows;
    const int64_t columns = shape_.columns;
    if (has_fp8_weight()) {
      quantize_fp8(context_, floats(rows), fp8(weights_, rows, weight_block()));
      return;
    }
    if (shape_.pairing == plan::Pairing::kBf16Bf16) {
      must(cudaMemcpyAsync(weights_, random_, weight_bytes(), cudaMemcpyDefault, stream_.handle()));
      return;
    }
    auto* codes = reinterpret_cast<uint8_t*>(out_);
    const MutableQuantizedView plain{format(),
                                     rows,
                                     columns,
                                     codes,
                                     columns / 2,
                                     codes + rows * columns / 2,
                                     block_of(format(), columns)};
    switch (format()) {
      case Format::kNvfp4:
        quantize_nvfp4(context_, floats(rows), plain, GlobalScale::kGiven);
        break;
      case Format::kMxfp4:
        quantize_mxfp4(context_, floats(rows), plain);
        break;
    }
    pack(context_, read_only(plain), packed(weights_));
  }

  void repeat(uint8_t* data, int64_t bytes, int64_t count) const {
    for (int64_t done = 1; done < count; done *= 2) {
      must(cudaMemcpyAsync(data + done * bytes, data, std::min(done, count - done) * bytes,
                           cudaMemcpyDefault, stream_.handle()));
    }
  }

  // x and the output are token-major.
  Gemm gemm(int copy, uint16_t* out) const {
    const int64_t groups = shape_.groups;
    Gemm result{};
    result.groups = {Grouping::kBatched, shape_.groups, static_cast<int>(shape_.tokens)};
    result.epilogue.out = {out, DType::kBFloat16, shape_.tokens, shape_.rows, groups * shape_.rows};
    result.epilogue.out_step = shape_.rows;
    uint8_t* input = inputs_ + copy * x_bytes_;
    if (plan::has_fp8_input(shape_.pairing)) {
      Fp8View x = read_only(fp8(input, groups * shape_.tokens, kTokenBlock));
      result.x_steps = {x.code_row_stride, x.scale_row_stride};
      x.rows = shape_.tokens, x.code_row_stride *= groups, x.scale_row_stride *= groups;
      if (shape_.has_coarse_scales) x.block_columns = kCoarseColumns;
      result.x = x;
    } else {
      result.x = MatrixView{input, DType::kBFloat16, shape_.tokens, shape_.columns,
                            groups * shape_.columns};
      result.x_steps = {shape_.columns};
    }
    uint8_t* weight = weights_ + copy * groups * matrix_bytes_;
    result.weight_steps = {matrix_bytes_, matrix_bytes_ / 4};
    if (has_fp8_weight()) {
      result.weight = read_only(fp8(weight, shape_.rows, weight_block()));
    } else if (shape_.pairing == plan::Pairing::kBf16Bf16) {
      result.weight =
          MatrixView{weight, DType::kBFloat16, shape_.rows, shape_.columns, shape_.columns};
      result.weight_steps = {matrix_bytes_ / 2};
    } else {
      result.weight = read_only(packed(weight));
      result.epilogue.weight_scales = slab::row_factors(read_only(packed(weight)));
      result.epilogue.weight_scale_step = matrix_bytes_ / 4;
    }
    return result;
  }

  Context context_;
  Stream stream_;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
  uint16_t* random_ = allocate<uint16_t>(kArena / 2);
  uint8_t* weights_ = allocate<uint8_t>(kArena);
  uint8_t* inputs_ = allocate<uint8_t>(kArena);
  uint16_t* out_ = allocate<uint16_t>(kArena / 2);
  uint16_t* expected_ = allocate<uint16_t>(kArena / 2);
  int* errors_ = allocate<int>(1);
  plan::LinearShape shape_{};
  int64_t x_bytes_ = 0;
  int64_t matrix_bytes_ = 0;
  int copies_ = 0;
};

void tune(Tuner& tuner, const std::string& line) {
  std::istringstream fields(line);
  std::string kind;
  std::size_t count = 0;
  const plan::LinearShape shape = plan::read_shape(fields, kind);
  if (!(fields >> count)) throw std::invalid_argument("cannot read the line: " + line);
  tuner.prepare(shape);
  std::vector<plan::LinearPlan> plans = plan::all_plans(shape, tuner.facts());
  std::ranges::sort(plans, {}, [&](const plan::LinearPlan& plan) {
    return plan::cost_model(shape.pairing).nanoseconds(shape, tuner.facts(), plan);
  });
  plans.resize(std::min(count, plans.size()));
  for (const plan::LinearPlan& plan : plans) {
    const plan::Tile& tile = plan::tiles(shape.pairing)[plan.tile];
    const int errors = tuner.count_errors(plan);
    std::printf("%s,%d,%ld,%ld,%ld,%d,%d,%d,%d,%d,%d,%d,%d,%d,%.2f\n", kind.c_str(), shape.groups,
                shape.tokens, shape.rows, shape.columns, tile.tokens, tile.warpgroups, tile.slabs,
                tile.stage_k, tile.blocks_per_sm, static_cast<int>(tile.form), tile.slab_rows,
                plan.schedule.split, errors, tuner.microseconds(plan));
  }
  std::fflush(stdout);
}

}  // namespace
}  // namespace blockscale::gpu

int main() {
  using namespace blockscale;
  cudaStream_t stream = nullptr;
  gpu::must(cudaStreamCreate(&stream));
  gpu::Tuner tuner({.device_type = DeviceType::kCuda, .stream = stream});
  std::puts(
      "kind,g,m,n,k,tokens,groups,slabs,stage_k,blocks_per_sm,form,slab_rows,split,errors,us");
  for (std::string line; std::getline(std::cin, line);) gpu::tune(tuner, line);
}
