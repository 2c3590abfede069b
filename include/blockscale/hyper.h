// DeepSeek-V4's hyper-connections: four residual streams, which are collapsed into a sublayer's
// input, and mixed with its output. docs/hyper.md has the mathematics.
//
// Streams are a bfloat16 matrix [T, 4 D], with D a multiple of 64. The rows of streams, x, y, fn
// and norm_weight are aligned to 16 bytes. Arrays are contiguous, and in the device's memory.
#pragma once

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale::hyper {

inline constexpr int kStreams = 4;
inline constexpr int kMixes = kStreams * (2 + kStreams);  // pre, post and comb
inline constexpr int kColumnStep = 64;
inline constexpr int kMaxIterations = 1000;

// A layer's weights and settings. The head has 4 rows of fn, one scale and 4 values of base.
struct Mixer {
  MatrixView fn;                 // float32 [24, 4 D]. A GPU uses 16 bits of each value.
  const float* scale = nullptr;  // [3]
  const float* base = nullptr;   // [24]
  MatrixView norm_weight = {};   // [1, D]. Without data, x is not normalized.
  int iterations = 20;
  float eps = 1e-6F;
  float norm_eps = 1e-6F;
};

// How a sublayer's output joins the streams.
template <Access kAccess>
struct BasicGates {
  Pointer<kAccess, float> post = nullptr;  // [T, 4]
  Pointer<kAccess, float> comb = nullptr;  // [T, 4, 4]: old stream i's weight in new stream j
};
using Gates = BasicGates<Access::kRead>;
using MutableGates = BasicGates<Access::kWrite>;

// What a sublayer is given.
struct Input {
  MutableMatrixView x;  // bfloat16 [T, D]
  // If it has codes, they become those of x in blocks of 1 x 128, under float32 powers of two.
  MutableFp8View fp8 = {};
};

// What a sublayer gave, and the streams that it joins.
struct Update {
  MatrixView y;  // bfloat16 [T, D]
  Gates gates;
  MutableMatrixView out;  // the new streams, which may be the old ones
};

void pre(const Context& context, const MatrixView& streams, const Mixer& mixer, const Input& input,
         const MutableGates& gates);

void post(const Context& context, const MatrixView& streams, const Update& update);

// The same bits as post(), and then pre() of the new streams.
void post_pre(const Context& context, const MatrixView& streams, const Update& update,
              const Mixer& mixer, const Input& input, const MutableGates& gates);

void head(const Context& context, const MatrixView& streams, const Mixer& mixer,
          const Input& input);

}  // namespace blockscale::hyper
