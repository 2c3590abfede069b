// The warpgroups that multiply. They are the first ones of their block.
#pragma once

namespace blockscale::gpu::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kStepBytes = 32;  // of a row of x, in one wgmma

// Which thread of the consumers this is.
struct Consumer {
  int warp;  // of the block
  int warpgroup;
  int thread;  // of the warpgroup
};

}  // namespace blockscale::gpu::sm90
