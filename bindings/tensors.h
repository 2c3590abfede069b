// Tensors as the C++ API's views. The Python package checks what users pass; the checks here keep
// a direct caller of the operators within the tensors' memory.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "blockscale/blockscale.h"

namespace blockscale::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Choices travel as their enumerator's number.
template <class Choice>
Choice to_choice(const std::string& name, std::int64_t number, Choice last) {
  if (number < 0 || number > static_cast<int>(last))
    throw std::invalid_argument("blockscale: there is no " + name + " " + std::to_string(number));
  return static_cast<Choice>(number);
}

inline Format to_format(std::int64_t number) {
  return to_choice("format", number, Format{kFormatCount - 1});
}

struct Blocking {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t matrices;
};

// A tensor that may be absent, or else its first entry along `axis`, if that is not negative.
class Entry {
 public:
  Entry() = default;
  Entry(const Tensor& tensor, int axis = -1) : tensor_(&tensor), axis_(axis) {}
  Entry(const OptionalTensor& tensor, int axis = -1)
      : tensor_(tensor ? &*tensor : nullptr), axis_(axis) {}

  explicit operator bool() const { return tensor_ != nullptr; }
  const Tensor& whole() const {
    if (tensor_ == nullptr) throw std::invalid_argument("a tensor that is needed is None");
    return *tensor_;
  }
  int axis() const { return axis_; }

  std::int64_t dim() const { return shape_ ? 2 : whole().dim() - (axis_ < 0 ? 0 : 1); }
  std::int64_t size(std::int64_t dim) const {
    return shape_ ? shape_->at(dim) : whole().size(outer(dim));
  }
  std::int64_t stride(std::int64_t dim) const {
    if (shape_) return dim == 0 ? shape_->back() : 1;
    return whole().stride(outer(dim));
  }
  ScalarType scalar_type() const { return whole().scalar_type(); }

 private:
  friend class Call;  // which reshapes

  std::int64_t outer(std::int64_t dim) const { return axis_ >= 0 && dim >= axis_ ? dim + 1 : dim; }

  const Tensor* tensor_ = nullptr;
  int axis_ = -1;
  std::optional<std::array<std::int64_t, 2>> shape_;
};

template <class T>
struct Rows {
  T* data;
  std::int64_t count;
  std::int64_t columns;
  std::int64_t stride;
};

// One call of an operator, on the device and current stream of `anchor`.
class Call {
 public:
  Call(const char* operation, const Tensor& anchor);
  Call(const char* operation, const Tensor& anchor, bool constant_weights);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const Context& context() const { return context_; }

  // A contiguous tensor on the call's device. Throws std::bad_alloc.
  Tensor allocate(const std::vector<std::int64_t>& shape, ScalarType type) const;

  MutableMatrixView matrix(const char* name, Entry tensor) const;

  // Views that would cost a microsecond each in Python. The first makes rows of all leading
  // dimensions, and the second cuts a packed weight's bytes into rows.
  Entry flattened(const char* name, const Tensor& tensor) const;
  Entry unflattened(const char* name, Entry tensor, std::int64_t rows, std::int64_t columns) const;

  // A vector, as a matrix of one row.
  MutableMatrixView row(const char* name, Entry tensor) const;

  // One float32, or one for each of `rows`.
  BasicRowScales<Access::kWrite> row_scales(const char* name, Entry tensor,
                                            std::int64_t rows) const;

  MutableQuantizedView quantized(const char* name, Format format, Entry codes, Entry scales,
                                 Entry global_scale) const;

  MutablePackedView packed(const char* name, Format format, bool for_fp8, Entry tensor,
                           std::int64_t rows, std::int64_t columns) const;

  MutableFp8View fp8(const char* name, Entry codes, Entry scales, const Blocking& blocking) const;

  IdView ids(const char* name, Entry tensor, std::int64_t rows, std::int64_t columns) const;

  // From one entry to the next, of which there must be `count`.
  std::int64_t step(const char* name, Entry tensor, std::int64_t count) const;

  MutableScaleBytes scale_bytes(const char* name, const Tensor& tensor) const;

  // `count` elements, in any shape.
  void* contiguous(const char* name, const Tensor& tensor, ScalarType type,
                   std::int64_t count) const;

  // `count` contiguous int32, or null if the tensor is absent.
  const std::int32_t* numbers(const char* name, Entry tensor, std::int64_t count) const;

  // A matrix of uint8 or int32 with contiguous rows. A size of -1 allows any.
  template <class T>
  Rows<T> rows(const char* name, Entry tensor, std::int64_t count, std::int64_t columns) const;

  void require(bool condition, const char* name, const char* rule, Entry tensor) const;

 private:
  void* data(const char* name, Entry tensor, int dimensions) const;
  std::uint8_t* bytes(const char* name, Entry tensor, int dimensions) const;
  DType float_type(const char* name, Entry tensor) const;

  const char* operation_;
  Context context_;
  OptionalTensor scratch_;
};

}  // namespace blockscale::bindings
