// The compiled Hopper kernels. Each format has a source file, so that they compile side by side.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>

#include "core/epilogue.h"
#include "plan/schedule.h"
#include "plan/tiles.h"

namespace blockscale::gpu::sm90 {

struct GemmParams {
  CUtensorMap x;        // [tokens, K]
  CUtensorMap weights;  // [slabs, units, a unit's 8-byte words]
  CUtensorMap out;      // [tokens, rows], if `staged`
  const slab::Footer* footer;
  Epilogue epilogue;
  plan::Schedule schedule;
  plan::Exchange exchange;
  bool staged;  // which of the two epilogues runs
  int prefetch_stages;
};

struct Kernel {
  const void* function;  // takes a GemmParams
  int threads;
  std::size_t shared_bytes;
};

using KernelTable = std::array<Kernel, plan::kTiles.size()>;

const KernelTable& nvfp4_kernels();
const KernelTable& mxfp4_kernels();

}  // namespace blockscale::gpu::sm90
