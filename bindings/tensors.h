// Tensors as the C++ API's views. The Python package checks what users pass; the checks here keep
// a direct caller of the operators within the tensors' memory.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "blockscale/blockscale.h"

namespace blockscale::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Formats travel as their enumerator's number.
Format to_format(std::int64_t number);

struct Blocking {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t matrices;
};

// One call of an operator, on the device and current stream of `anchor`.
class Call {
 public:
  Call(const char* operation, const Tensor& anchor);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const Context& context() const { return context_; }

  MutableMatrixView matrix(const char* name, const Tensor& tensor) const;

  // A vector, as a matrix of one row.
  MutableMatrixView row(const char* name, const OptionalTensor& tensor) const;

  // One float32, or one for each of `rows`.
  BasicRowScales<Access::kWrite> row_scales(const char* name, const OptionalTensor& tensor,
                                            std::int64_t rows) const;

  MutableQuantizedView quantized(const char* name, Format format, const Tensor& codes,
                                 const Tensor& scales, const OptionalTensor& global_scale) const;

  MutablePackedView packed(const char* name, Format format, const Tensor& tensor, std::int64_t rows,
                           std::int64_t columns) const;

  MutableFp8View fp8(const char* name, const Tensor& codes, const Tensor& scales,
                     const Blocking& blocking) const;

  MutableScaleBytes scale_bytes(const char* name, const Tensor& tensor) const;

  // `count` elements, in any shape.
  void* contiguous(const char* name, const Tensor& tensor, ScalarType type,
                   std::int64_t count) const;

 private:
  void require(bool condition, const char* name, const char* rule, const Tensor& tensor) const;
  void* data(const char* name, const Tensor& tensor, int dimensions) const;
  std::uint8_t* bytes(const char* name, const Tensor& tensor, int dimensions) const;
  DType float_type(const char* name, const Tensor& tensor) const;

  const char* operation_;
  Context context_;
  OptionalTensor scratch_;
};

}  // namespace blockscale::bindings
