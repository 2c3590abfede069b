#include "cuda/gemm/slow_path.h"

#include <array>
#include <atomic>
#include <string>

#include "cuda/runtime/tensor_map.h"

namespace blockscale::gpu {
namespace {

// Smaller weights take a few microseconds on any kernel.
constexpr int64_t kLargeWeight = int64_t{1} << 22;

enum Cause : uint8_t { kUnpacked, kUnaligned, kWantsFloats, kWantsRows, kFineWeight, kCauses };

constexpr std::array<const char*, kCauses> kRemedies = {
    "The FP4 weight is not packed. Call pack on it once, at load.",
    "Rows of x or of the weight are not aligned to 16 bytes. Pass contiguous copies.",
    "This weight has a fast kernel only for floats. Pass x unquantized, or pack MXFP4 for \"fp8\".",
    "This weight has a fast kernel only for an x of floats, or of FP8 in blocks of 1 x 128.",
    "Only Hopper has a fast kernel for FP8 weights in blocks of 32 columns. Use blocks of 128.",
};

Cause cause_of(const Gemm& gemm) {
  const auto is_unaligned = [](const auto* view, int64_t count, const Steps& steps) {
    return view != nullptr && !ByteStack(*view, count, steps.data).suits_tma();
  };
  const auto* x = std::get_if<Fp8View>(&gemm.x);
  const auto* fp8 = std::get_if<Fp8View>(&gemm.weight);
  const auto* plain = std::get_if<MatrixView>(&gemm.weight);
  const auto* packed = std::get_if<PackedView>(&gemm.weight);
  if (std::holds_alternative<QuantizedView>(gemm.weight)) return kUnpacked;
  if (plain != nullptr && x != nullptr) return kWantsFloats;
  if (packed != nullptr && packed->input_format != InputFormat::kFp8) return kWantsFloats;
  if (is_unaligned(x, gemm.groups.matrices(), gemm.x_steps) ||
      is_unaligned(fp8, gemm.groups.count, gemm.weight_steps) ||
      is_unaligned(plain, gemm.groups.count, gemm.weight_steps))
    return kUnaligned;
  const bool has_rows = x == nullptr || x->block_rows == 1;
  return fp8 != nullptr && fp8->block_columns == 32 && has_rows ? kFineWeight : kWantsRows;
}

}  // namespace

void warn_if_large(const Context& context, const Gemm& gemm) {
  static std::array<std::atomic_flag, kCauses> has_warned;
  const int64_t rows = gemm.epilogue.out.columns;
  const int64_t columns = std::visit([](const auto& x) { return x.columns; }, gemm.x);
  if (context.warn == nullptr || rows * columns < kLargeWeight) return;
  const Cause cause = cause_of(gemm);
  if (has_warned.at(cause).test_and_set()) return;
  context.warn(("blockscale: a product by a weight of " + std::to_string(rows) + " x " +
                std::to_string(columns) +
                " runs on the general kernel, which is many times slower. " + kRemedies.at(cause))
                   .c_str());
}

}  // namespace blockscale::gpu
