// The CPU backend.
#pragma once

#include <optional>
#include <string_view>

#include "blockscale/context.h"
#include "blockscale/options.h"
#include "blockscale/rmsnorm.h"
#include "blockscale/swizzle.h"
#include "core/expert_layer.h"
#include "core/indexer.h"
#include "core/prenorm.h"
#include "core/problems.h"
#include "core/quantizer.h"

namespace blockscale::cpu {

std::string_view instruction_set(Backend backend);

void quantize(const Context& context, const QuantizeProblem& problem);
void quantize_fp8(const Context& context, const Fp8Problem& problem);
void rmsnorm_nvfp4(const Context& context, const QuantizeProblem& problem, const RmsNorm& norm);
void rmsnorm_fp8(const Context& context, const Fp8Problem& problem, const RmsNorm& norm);
void dequantize(const Context& context, const DequantizeProblem& problem);

// Without `offsets`, `experts` is 1.
void swizzle(const Context& context, const ScaleBytes& plain, const std::int32_t* offsets,
             int64_t experts, uint8_t* out);
void unswizzle(const Context& context, const uint8_t* swizzled, const MutableScaleBytes& out);

// The number of the first one, as core/packable.h counts them.
std::optional<int64_t> find_failed_check(const Context& context, const QuantizedView& weight,
                                         InputFormat input_format);
void pack(const Context& context, const QuantizedView& weight, const MutablePackedView& out);
void unpack(const Context& context, const PackedView& weight, const MutableQuantizedView& out);

void linear(const Context& context, const Options& options, const LinearProblem& problem);

void prenorm_linear(const Context& context, const PrenormArguments& arguments);

void route(const Context& context, const RouteArguments& arguments);
void moe(const Context& context, const Options& options, const MoeProblem& problem);

void write_cache(const Context& context, const indexer::MutableCacheView& cache,
                 const MatrixView& keys, const IdView& slots, const Fp8Rule& rule);
void gather_cache(const Context& context, const indexer::CacheView& cache, const IdView& slots,
                  const indexer::MutableKeysView& out);
void logits(const Context& context, const Options& options, const indexer::LogitsProblem& problem);
void top_k(const Context& context, const Options& options, const indexer::TopKProblem& problem);

// Calls run(temporary memory for the calls that it makes).
void with_scratch(const Context& context, int64_t bytes, const std::function<void(void*)>& run);

// The same with a chosen instruction set.
struct Kernels;
struct FloatKernels;
void quantize_with(const FloatKernels& isa, const Context& context, const QuantizeProblem& problem);
void linear_with(const Kernels& isa, const Context& context, bool batch_invariant,
                 const LinearProblem& problem);

}  // namespace blockscale::cpu
