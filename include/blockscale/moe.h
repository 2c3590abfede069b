// A layer of experts: gate and up projections, an activation, and a down projection.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <variant>

#include "blockscale/linear.h"
#include "blockscale/route.h"

namespace blockscale {

// g = min(gate, limit), u = clamp(up, -limit, limit), h = g * sigmoid(alpha * g) * (u + up_offset)
struct SwiGlu {
  float limit = std::numeric_limits<float>::infinity();
  float alpha = 1;
  float up_offset = 0;
};

enum class ActivationKind : std::uint8_t {
  kSwiGlu,
  kGeGluTanh,  // h = gelu(gate) * up, with GELU's approximation by tanh
  kGeGlu,      // likewise, with GELU itself
  kRelu2,      // h = max(up, 0)^2
};

// Without a gate, `gate_up` and its bias have only the I up rows, and no GateUpOrder applies.
constexpr bool is_gated(ActivationKind kind) { return kind != ActivationKind::kRelu2; }

// What a projection's input becomes. FP8 has one scale a row, which for x is a power of two. NVFP4
// has one global scale a row.
enum class Activations : std::uint8_t { kBf16, kFp8, kNvfp4 };

enum class GateUpOrder : std::uint8_t {
  kInterleaved,  // each gate row, then its up row
  kHalves,       // all gate rows, then all up rows
};

struct Projection {
  WeightView weight;  // the first expert's
  Steps steps = {};
  Activations activations = Activations::kBf16;
  MatrixView bias = {};  // a row for each expert, or no data
};

// Hopper's fused kernel takes interleaved FP4 weights that were packed for their activations, and
// FP8 weights in blocks of 128 x 128 with FP8 activations.
struct Experts {
  std::int64_t count = 0;
  Projection gate_up;  // [2 I, H]
  Projection down;     // [H, I]
  GateUpOrder weight_order = GateUpOrder::kInterleaved;
  GateUpOrder bias_order = GateUpOrder::kInterleaved;
  SwiGlu activation = {};  // which any other kind leaves at its defaults
  ActivationKind activation_kind = ActivationKind::kSwiGlu;
};

struct SharedProjection {
  WeightView weight;  // quantized
  Activations activations = Activations::kBf16;
};

// A dense expert that every token takes with weight 1. It has the routed experts' activation, but
// its own formats and width I'. On Hopper, FP8 weights are fast only with FP8 activations.
struct SharedExpert {
  SharedProjection gate_up;  // [2 I', H]
  SharedProjection down;     // [H, I']
  GateUpOrder weight_order = GateUpOrder::kHalves;
};

// An FP8 x has a scale for each row. It is not quantized again: unless the activations are FP8,
// its values are rounded to bfloat16.
using ExpertInput = std::variant<MatrixView, Fp8View>;

// At least moe_workspace_bytes() of the device's memory. Without data, a call gets its own.
struct Workspace {
  void* data = nullptr;
  std::int64_t bytes = 0;
};

struct Routing {
  MatrixView weights;  // [T, top_k]
  IdView ids;
  // The local expert is expert_map[id] if there is a map, else id - first_expert. One that does
  // not exist adds nothing.
  std::int64_t first_expert = 0;
  const std::int32_t* expert_map = nullptr;
  std::int64_t map_size = 0;
  float scale = 1;
};

struct MoeArguments {
  Experts experts;
  ExpertInput x;  // [T, H]
  Routing routing;
  MutableMatrixView out;  // [T, H]. It may be a float x itself, but overlaps nothing else.
  Workspace workspace = {};
  std::optional<SharedExpert> shared = std::nullopt;  // to which the routing's scale does not apply
};

// Each expert's result is rounded to bfloat16. They are weighted and summed in float32, in order,
// and the shared expert's comes last.
void moe(const Context& context, const MoeArguments& arguments);

// route() and then moe() on its results, so the routing's own `weights` and `ids` have no data. On
// Hopper, up to 16 tokens can take two launches for both.
void routed_moe(const Context& context, const RouteArguments& router,
                const MoeArguments& arguments);

struct MaskedMoeArguments {
  Experts experts;
  ExpertInput x;  // the first expert's [C, H]
  Steps x_steps = {};
  const std::int32_t* counts = nullptr;  // in the device's memory
  MutableMatrixView out;
  std::int64_t out_step = 0;
  std::int64_t expected_rows = 0;  // a typical count, or 0
  Workspace workspace = {};
};

// Each expert takes the first counts[e] rows of its own matrix. The others are not written.
void masked_moe(const Context& context, const MaskedMoeArguments& arguments);

// `rows` is T * top_k, or E * C. Beyond a bound, calls work in chunks and need no more.
std::int64_t moe_workspace_bytes(std::int64_t hidden, std::int64_t width, std::int64_t rows);

// With a shared expert of that width, or 0 for none. If top_k is 0, its `rows` are T.
std::int64_t moe_workspace_bytes(std::int64_t hidden, std::int64_t width, std::int64_t rows,
                                 std::int64_t shared_width);

}  // namespace blockscale
