// The GPU backend of a build without CUDA.
#include <stdexcept>

#include "cuda/backend.h"

namespace blockscale::gpu {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "blockscale: this build has no CUDA kernels; rebuild with -DBLOCKSCALE_CUDA=ON");
}

}  // namespace

bool is_built() { return false; }

void quantize(const Context&, const QuantizeProblem&) { refuse(); }
void quantize_fp8(const Context&, const Fp8Problem&) { refuse(); }
void rmsnorm_nvfp4(const Context&, const QuantizeProblem&, const RmsNorm&) { refuse(); }
void rmsnorm_fp8(const Context&, const Fp8Problem&, const RmsNorm&) { refuse(); }
void dequantize(const Context&, const DequantizeProblem&) { refuse(); }
void swizzle(const Context&, const ScaleBytes&, const std::int32_t*, int64_t, uint8_t*) {
  refuse();
}
void unswizzle(const Context&, const uint8_t*, const MutableScaleBytes&) { refuse(); }
std::optional<int64_t> find_failed_check(const Context&, const QuantizedView&, InputFormat) {
  refuse();
}
void pack(const Context&, const QuantizedView&, const MutablePackedView&) { refuse(); }
void unpack(const Context&, const PackedView&, const MutableQuantizedView&) { refuse(); }
void linear(const Context&, const Options&, const LinearProblem&) { refuse(); }
void prenorm_linear(const Context&, const PrenormArguments&) { refuse(); }
void route(const Context&, const RouteArguments&) { refuse(); }
void moe(const Context&, const Options&, const MoeProblem&) { refuse(); }
void write_cache(const Context&, const indexer::MutableCacheView&, const MatrixView&, const IdView&,
                 const Fp8Rule&) {
  refuse();
}
void gather_cache(const Context&, const indexer::CacheView&, const IdView&,
                  const indexer::MutableKeysView&) {
  refuse();
}
void logits(const Context&, const Options&, const indexer::LogitsProblem&) { refuse(); }
void top_k(const Context&, const Options&, const indexer::TopKProblem&) { refuse(); }
void with_scratch(const Context&, int64_t, const std::function<void(void*)>&) { refuse(); }

}  // namespace blockscale::gpu
