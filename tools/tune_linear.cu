// Times the Hopper GEMM under many plans, for fit_cost_model.
//
// Reads lines of "nvfp4|mxfp4 M N K CANDIDATES" and times the CANDIDATES plans that the present
// cost model likes best, each by one replay of a graph over rotating inputs. Each is first compared
// with the portable kernel; the CSV counts the differences as errors.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "blockscale/blockscale.h"
#include "cuda/common/elementwise.cuh"
#include "cuda/sm80/linear.h"
#include "cuda/sm90/linear.h"
#include "plan/cost_model.h"

namespace blockscale::gpu {
namespace {

constexpr int64_t kRotatedBytes = 400 << 20;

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

__global__ void count_differences(MatrixView got, MatrixView expected, float floor, int* count) {
  begin_kernel();
  for_each_item({got.rows, got.columns}, [&](int64_t row, int64_t column) {
    const float value = load(expected, row, column);
    if (!(fabsf(load(got, row, column) - value) <= floor + fabsf(value) / 100)) atomicAdd(count, 1);
  });
}

class Tuner {
 public:
  explicit Tuner(const Context& context) : context_(context), stream_(context) {
    launch(stream_, fill_random, flat_grid(kArena / 2), random_, kArena / 2);
    must(cudaEventCreate(&start_));
    must(cudaEventCreate(&stop_));
  }

  void prepare(Format format, const plan::LinearShape& shape) {
    shape_ = shape;
    format_ = format;
    weight_bytes_ =
        round_up(packed_bytes(DeviceType::kCuda, format, shape.rows, shape.columns), 256);
    const int64_t bytes = weight_bytes_ + shape.tokens * shape.columns * 2;
    copies_ = static_cast<int>(std::clamp<int64_t>(ceil_div(kRotatedBytes, bytes), 2, 256));
    const MatrixView source{random_, DType::kBFloat16, shape.rows, shape.columns, shape.columns};
    auto* codes = reinterpret_cast<uint8_t*>(out_);
    const MutableQuantizedView plain{format,
                                     shape.rows,
                                     shape.columns,
                                     codes,
                                     shape.columns / 2,
                                     codes + shape.rows * shape.columns / 2,
                                     shape.columns / block_size(format)};
    if (format == Format::kNvfp4) {
      quantize_nvfp4(context_, source, plain, GlobalScale::kGiven);
    } else {
      quantize_mxfp4(context_, source, plain);
    }
    pack(context_, read_only(plain), {format, shape.rows, shape.columns, weights_});
    for (int copy = 1; copy < copies_; ++copy) {
      must(cudaMemcpyAsync(weights_ + copy * weight_bytes_, weights_, weight_bytes_,
                           cudaMemcpyDefault, stream_.handle()));
    }
    sm80::linear(stream_, x(0), weight(0), epilogue(0, expected_), 0);
  }

  int count_errors(const plan::LinearPlan& plan) {
    must(cudaMemsetAsync(out_, 0xFF, shape_.tokens * shape_.rows * 2, stream_.handle()));
    must(cudaMemsetAsync(errors_, 0, sizeof(int), stream_.handle()));
    sm90::linear(stream_, x(0), weight(0), epilogue(0, out_), plan);
    launch(stream_, count_differences, flat_grid(shape_.tokens * shape_.rows),
           read_only(epilogue(0, out_).out), read_only(epilogue(0, expected_).out), 0.02F, errors_);
    int errors = 0;
    must(cudaMemcpyAsync(&errors, errors_, sizeof errors, cudaMemcpyDefault, stream_.handle()));
    must(cudaStreamSynchronize(stream_.handle()));
    return errors;
  }

  float microseconds(const plan::LinearPlan& plan) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    must(cudaStreamBeginCapture(stream_.handle(), cudaStreamCaptureModeGlobal));
    for (int copy = 0; copy < copies_; ++copy) {
      sm90::linear(stream_, x(copy), weight(copy), epilogue(copy, out_), plan);
    }
    must(cudaStreamEndCapture(stream_.handle(), &graph));
    must(cudaGraphInstantiate(&executable, graph));
    // A rest lets the clock recover, which otherwise sinks by 15% over a run of large products.
    std::this_thread::sleep_for(std::chrono::microseconds(shape_.tokens * shape_.rows *
                                                          shape_.columns * copies_ / 150'000'000));
    std::array<float, 2> times{};
    for (float& time : times) {
      must(cudaEventRecord(start_, stream_.handle()));
      must(cudaGraphLaunch(executable, stream_.handle()));
      must(cudaEventRecord(stop_, stream_.handle()));
      must(cudaEventSynchronize(stop_));
      must(cudaEventElapsedTime(&time, start_, stop_));
    }
    must(cudaGraphExecDestroy(executable));
    must(cudaGraphDestroy(graph));
    return times[1] * 1000 / static_cast<float>(copies_);
  }

  const plan::DeviceFacts& facts() const { return sm90::device_facts(stream_); }

 private:
  static constexpr int64_t kArena = int64_t{2} << 30;

  MatrixView x(int copy) const {
    return {random_ + copy * shape_.tokens * shape_.columns, DType::kBFloat16, shape_.tokens,
            shape_.columns, shape_.columns};
  }
  PackedView weight(int copy) const {
    return {format_, shape_.rows, shape_.columns, weights_ + copy * weight_bytes_};
  }
  Epilogue epilogue(int copy, uint16_t* out) const {
    Epilogue result;
    result.out = {out, DType::kBFloat16, shape_.tokens, shape_.rows, shape_.rows};
    result.weight_scales = slab::global_scales(weight(copy));
    return result;
  }

  Context context_;
  Stream stream_;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
  uint16_t* random_ = allocate<uint16_t>(kArena / 2);
  uint8_t* weights_ = allocate<uint8_t>(kArena);
  uint16_t* out_ = allocate<uint16_t>(kArena / 2);
  uint16_t* expected_ = allocate<uint16_t>(kArena / 2);
  int* errors_ = allocate<int>(1);
  plan::LinearShape shape_{};
  Format format_ = Format::kNvfp4;
  int64_t weight_bytes_ = 0;
  int copies_ = 0;
};

void tune(Tuner& tuner, const std::string& line) {
  std::istringstream fields(line);
  std::string format;
  plan::LinearShape shape{0, 0, 0, true, false, 0};
  std::size_t count = 0;
  fields >> format >> shape.tokens >> shape.rows >> shape.columns >> count;
  tuner.prepare(format == "nvfp4" ? Format::kNvfp4 : Format::kMxfp4, shape);
  std::vector<plan::LinearPlan> plans = plan::all_plans(shape, tuner.facts());
  std::ranges::sort(plans, {}, [&](const plan::LinearPlan& plan) {
    return plan::CostModel{}.nanoseconds(shape, tuner.facts(), plan);
  });
  plans.resize(std::min(count, plans.size()));
  for (const plan::LinearPlan& plan : plans) {
    const plan::Tile& tile = plan::kTiles.at(plan.tile);
    const int errors = tuner.count_errors(plan);
    std::printf("%s,%ld,%ld,%ld,%d,%d,%d,%d,%d,%d,%d,%d,%.2f\n", format.c_str(), shape.tokens,
                shape.rows, shape.columns, tile.tokens, tile.groups, tile.slabs, tile.stage_k,
                tile.blocks_per_sm, plan.schedule.split, plan.schedule.clusters, errors,
                tuner.microseconds(plan));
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
  std::puts("format,m,n,k,tokens,groups,slabs,stage_k,blocks_per_sm,split,clusters,errors,us");
  for (std::string line; std::getline(std::cin, line);) gpu::tune(tuner, line);
}
