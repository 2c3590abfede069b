// Times how long a Hopper GPU takes to hand a token's values from one step to the next: between
// kernels, as the library does, and within one persistent kernel.
//
// In a step, each block reads all 4096 values of the step before, and writes its own share.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cuda/atomic>

namespace {

constexpr int kBlocks = 128;
constexpr int kThreads = 256;
constexpr int kSteps = 512;

// A thread reads two of these, in place of 16 values of bfloat16.
struct Memory {
  uint4 values[2][2 * kThreads];
  unsigned arrivals;
};

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "time_handover: %s\n", cudaGetErrorString(status));
  std::exit(1);
}

// Each value counts the steps that have led to it.
__device__ void take_step(Memory& memory, unsigned step) {
  constexpr int kShare = 2 * kThreads / kBlocks;
  const uint4* before = memory.values[step % 2] + threadIdx.x;
  const uint4 first = __ldcg(before);
  const uint4 second = __ldcg(before + kThreads);
  const unsigned count = __syncthreads_and(first.x == step && second.x == step) ? step + 1 : 0;
  if (threadIdx.x < kShare)
    memory.values[(step + 1) % 2][blockIdx.x * kShare + threadIdx.x] = {count, 0, 0, 0};
}

__global__ void step_kernel(Memory* memory, unsigned step) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  take_step(*memory, step);
}

__global__ void persistent_kernel(Memory* memory) {
  const cuda::atomic_ref<unsigned, cuda::thread_scope_device> arrivals(memory->arrivals);
  for (unsigned step = 0; step < kSteps; ++step) {
    take_step(*memory, step);
    __syncwarp();
    if (threadIdx.x == 0) {
      arrivals.fetch_add(1, cuda::memory_order_release);
      while (arrivals.load(cuda::memory_order_acquire) < (step + 1) * kBlocks) {
      }
    }
    __syncthreads();
  }
}

// The median of 9 replays of a graph.
template <class Launch>
void time_steps(const char* name, cudaLaunchAttribute attribute, Launch launch) {
  Memory* memory = nullptr;
  cudaLaunchConfig_t config{};
  config.gridDim = kBlocks;
  config.blockDim = kThreads;
  config.attrs = &attribute;
  config.numAttrs = 1;
  check(cudaMalloc(&memory, sizeof *memory));
  check(cudaStreamCreate(&config.stream));
  check(cudaStreamBeginCapture(config.stream, cudaStreamCaptureModeGlobal));
  launch(config, memory);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t steps = nullptr;
  check(cudaStreamEndCapture(config.stream, &graph));
  check(cudaGraphInstantiate(&steps, graph));
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  std::array<float, 9> times{};
  for (float& ms : times) {
    check(cudaMemsetAsync(memory, 0, sizeof *memory, config.stream));
    check(cudaEventRecord(events[0], config.stream));
    check(cudaGraphLaunch(steps, config.stream));
    check(cudaEventRecord(events[1], config.stream));
    unsigned count = 0;
    check(cudaMemcpy(&count, memory->values[kSteps % 2], sizeof count, cudaMemcpyDeviceToHost));
    check(cudaEventElapsedTime(&ms, events[0], events[1]));
    if (count != kSteps) {
      std::fprintf(stderr, "time_handover: %s: a step read stale values\n", name);
      std::exit(1);
    }
  }
  std::ranges::sort(times);
  std::printf("%s: %.2f us a step\n", name, times[times.size() / 2] * 1000 / kSteps);
}

}  // namespace

int main() {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  time_steps("A kernel for each step", overlap, [](const auto& config, Memory* memory) {
    for (unsigned step = 0; step < kSteps; ++step)
      check(cudaLaunchKernelEx(&config, step_kernel, memory, step));
  });
  cudaLaunchAttribute together{};
  together.id = cudaLaunchAttributeCooperative;
  together.val.cooperative = 1;
  time_steps("One kernel, with a barrier", together, [](const auto& config, Memory* memory) {
    check(cudaLaunchKernelEx(&config, persistent_kernel, memory));
  });
}
