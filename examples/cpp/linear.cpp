// Quantizes a weight to MXFP4, packs it and multiplies by it, on the CPU. On a GPU the calls are
// the same, with device pointers and a context of {.device_type = DeviceType::kCuda, .stream =
// stream}.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "blockscale/blockscale.h"

namespace bs = blockscale;

int main() {
  constexpr std::int64_t m = 4;
  constexpr std::int64_t n = 256;
  constexpr std::int64_t k = 512;
  std::vector<float> x(m * k);
  std::vector<float> weight(n * k);
  std::vector<float> y(m * n);
  std::mt19937 engine;
  std::normal_distribution<float> normal;
  for (auto* values : {&x, &weight}) {
    std::ranges::generate(*values, [&] { return normal(engine); });
  }
  const bs::Context cpu;

  std::vector<std::uint8_t> codes(n * k / 2);
  std::vector<std::uint8_t> scales(n * k / 32);
  const bs::MutableQuantizedView quantized{bs::Format::kMxfp4, n,     k, codes.data(), k / 2,
                                           scales.data(),      k / 32};
  bs::quantize_mxfp4(cpu, {weight.data(), bs::DType::kFloat32, n, k, k}, quantized);

  std::vector<std::uint8_t> bytes(bs::packed_bytes(cpu.device_type, bs::Format::kMxfp4, n, k));
  const bs::MutablePackedView packed{bs::Format::kMxfp4, n, k, bytes.data()};
  bs::pack(cpu, read_only(quantized), packed);

  bs::linear(cpu, {.x = bs::MatrixView{x.data(), bs::DType::kFloat32, m, k, k},
                   .weight = read_only(packed),
                   .out = {y.data(), bs::DType::kFloat32, m, n, n}});

  double difference = 0;
  double size = 0;
  for (std::int64_t i = 0; i < m * n; ++i) {
    const float* token = &x[i / n * k];
    const double exact = std::inner_product(token, token + k, &weight[i % n * k], 0.0);
    difference = std::hypot(difference, y[i] - exact);
    size = std::hypot(size, exact);
  }
  std::printf("Relative error against the unquantized product: %.3f\n", difference / size);
  return difference < 0.15 * size ? 0 : 1;  // MXFP4's own is about 0.12
}
