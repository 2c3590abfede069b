// Runs every instruction set that this CPU has; the API alone reaches only two.
#include <gtest/gtest.h>

#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "matrices.h"

namespace blockscale::cpu {
namespace {

using namespace blockscale::testing;

void expect_exact_product(Format format, int64_t tokens, int64_t rows, int64_t blocks) {
  const int64_t columns = blocks * block_size(format);
  Floats x = random_integers(tokens, columns);
  Quantized weight = random_weight(format, rows, columns);
  const std::vector<float> expected = product(x, weight);
  for (const Kernels* isa : supported_kernels()) {
    for (const bool batch_invariant : {false, true}) {
      Floats out{tokens, rows};
      Epilogue epilogue;
      epilogue.out = out.view();
      linear_with(
          *isa, {}, batch_invariant,
          {tokens, rows, columns, read_only(x.view()), read_only(weight.view()), epilogue, false});
      ASSERT_EQ(out.values, expected)
          << isa->name << ": " << tokens << " x " << rows << " x " << columns;
    }
  }
}

TEST(CpuKernels, ProductsAreExactAtEveryEdge) {
  for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
    for (const int64_t tokens : {1, 2, 3, 4, 7, 13, 33}) {
      for (const int64_t rows : {1, 7, 101}) {
        for (const int64_t blocks : {0, 1, 2, 35})
          expect_exact_product(format, tokens, rows, blocks);
      }
    }
    expect_exact_product(format, kMaxTaskTokens + 3, 50, 3);
  }
}

TEST(CpuKernels, AllQuantizeToTheSameBytes) {
  Floats x{60, 1088};
  for (uint32_t i = 0; i < x.values.size(); ++i) x.values[i] = bf16_to_float(i + 200);
  for (const QuantizerRule rule :
       {QuantizerRule::kMxfp4Ceil, QuantizerRule::kMxfp4Floor, QuantizerRule::kNvfp4Row}) {
    const auto run = [&](const Kernels& isa) {
      Quantized out{rule == QuantizerRule::kNvfp4Row ? Format::kNvfp4 : Format::kMxfp4, x.rows,
                    x.columns};
      quantize_with(isa.floats, {}, {read_only(x.view()), out.view(), rule, kNvfp4Divisor});
      return std::tuple(out.codes, out.scales, out.global_scales);
    };
    for (const Kernels* isa : supported_kernels())
      EXPECT_TRUE(run(*isa) == run(kPortableKernels)) << isa->name;
  }
}

}  // namespace
}  // namespace blockscale::cpu
