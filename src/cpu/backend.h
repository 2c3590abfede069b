// The CPU backend.
#pragma once

#include <optional>
#include <string_view>

#include "blockscale/context.h"
#include "blockscale/options.h"
#include "core/problems.h"
#include "core/quantizer.h"

namespace blockscale::cpu {

std::string_view instruction_set(Backend backend);

void quantize(const Context& context, const QuantizeProblem& problem);

// The number of the first such scale, as core/packable.h counts them.
std::optional<int64_t> find_unpackable_scale(const Context& context, const QuantizedView& weight);
void pack(const Context& context, const QuantizedView& weight, const MutablePackedView& out);
void unpack(const Context& context, const PackedView& weight, const MutableQuantizedView& out);

void linear(const Context& context, const Options& options, const LinearProblem& problem);

// The same with a chosen instruction set.
struct Kernels;
void quantize_with(const Kernels& isa, const Context& context, const QuantizeProblem& problem);
void linear_with(const Kernels& isa, const Context& context, bool batch_invariant,
                 const LinearProblem& problem);

}  // namespace blockscale::cpu
