// Runs every instruction set that this CPU has; the API alone reaches only two.
#include <gtest/gtest.h>

#include <algorithm>

#include "cpu/kernels.h"
#include "matrices.h"

namespace blockscale::cpu {
namespace {

using namespace blockscale::testing;

std::vector<float> multiply(const Kernels& isa, bool batch_invariant, Floats& x,
                            const WeightView& weight, int64_t rows, int fp8_columns) {
  Floats out{x.rows, rows};
  LinearProblem problem{};
  problem.groups.tokens = static_cast<int>(x.rows);
  problem.rows = rows;
  problem.columns = x.columns;
  problem.x = read_only(x.view());
  problem.weight = weight;
  problem.epilogue.out = out.view();
  problem.fp8_columns = fp8_columns;
  run_with(isa, {Context{}, {.batch_invariant = batch_invariant}}, problem);
  return out.values;
}

// FP8 holds these x exactly.
template <class Weight>
void expect_exact_product(Weight weight, int64_t tokens) {
  Floats x = random_integers(tokens, weight.columns);
  const std::vector<float> expected = product(x, read_only(weight.view()));
  for (const Kernels* isa : supported_kernels()) {
    for (const bool batch_invariant : {false, true}) {
      ASSERT_EQ(multiply(*isa, batch_invariant, x, read_only(weight.view()), weight.rows,
                         tokens % 2 == 0 ? 0 : kCoarseColumns),
                expected)
          << isa->name << ": " << tokens << " x " << weight.rows << " x " << weight.columns;
    }
  }
}

void expect_exact_products(int64_t tokens, int64_t rows, int64_t blocks) {
  expect_exact_product(random_weight(Format::kNvfp4, rows, blocks * 16), tokens);
  expect_exact_product(random_weight(Format::kMxfp4, rows, blocks * 32), tokens);
  expect_exact_product(random_fp8(rows, blocks * 16, 32), tokens);
  expect_exact_product(random_fp8(rows, blocks * 16, 128), tokens);
}

TEST(CpuKernels, ProductsAreExactAtEveryEdge) {
  for (const int64_t tokens : {1, 2, 3, 4, 7, 13, 33, 34}) {
    for (const int64_t rows : {1, 7, 101}) {
      for (const int64_t blocks : {0, 1, 2, 35}) expect_exact_products(tokens, rows, blocks);
    }
  }
  expect_exact_products(kMaxTaskTokens + 3, 50, 3);
}

TEST(CpuKernels, AllDecodeEveryFp8Code) {
  Fp8 weight{256, 32, 32};
  std::ranges::fill(weight.scales, 1);
  for (int code = 0; code < 256; ++code) weight.codes[code * 32 + code % 32] = code;
  Floats ones{1, 32, std::vector<float>(32, 1)};
  for (const Kernels* isa : supported_kernels()) {
    const std::vector<float> got = multiply(*isa, false, ones, read_only(weight.view()), 256, 0);
    for (int code = 0; code < 256; ++code) {
      EXPECT_TRUE((code & 0x7F) == kE4m3Nan ? std::isnan(got[code])
                                            : got[code] == e4m3_to_float(code))
          << isa->name << ": " << code;
    }
  }
}

TEST(CpuKernels, AllQuantizeAndSearchToTheSameBytes) {
  Floats x{60, 1088};
  // Nearly every bfloat16, shuffled so that a block spans a few octaves.
  for (uint32_t i = 0; i < x.values.size(); ++i)
    x.values[i] = bf16_to_float(i / 340 * 340 + i * 37 % 340 + 200);
  for (const QuantizerRule rule :
       {QuantizerRule::kMxfp4Ceil, QuantizerRule::kMxfp4Floor, QuantizerRule::kNvfp4Row}) {
    const auto run = [&](const Kernels& isa) {
      Quantized out{rule == QuantizerRule::kNvfp4Row ? Format::kNvfp4 : Format::kMxfp4, x.rows,
                    x.columns};
      run_with(isa.floats, {}, {read_only(x.view()), out.view(), rule, kNvfp4Divisor});
      const Quantized plain = out;
      MatrixView importance = read_only(x.view());
      importance.rows = 1;
      run_with(isa.floats, {}, SearchProblem{read_only(x.view()), out.view(), importance});
      EXPECT_NE(out.scales, plain.scales);
      return std::tuple(plain.codes, plain.scales, out.codes, out.scales, out.global_scales);
    };
    for (const Kernels* isa : supported_kernels())
      EXPECT_TRUE(run(*isa) == run(kPortableKernels)) << isa->name;
  }
}

}  // namespace
}  // namespace blockscale::cpu
