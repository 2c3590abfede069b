#include "tensors.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>

namespace blockscale::bindings {
namespace {

using std::int64_t;

constexpr const char* kPackedRule = "hold the contiguous bytes that pack made for its spec";

// The stable ABI can neither pass on nor throw PyTorch's OutOfMemoryError. Python gets this as a
// MemoryError, like a failure of the CPU backend's own allocations.
class AllocationError : public std::bad_alloc {
 public:
  explicit AllocationError(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // which is copied without throwing
};

// Looked up at run time, so that the library also loads under a PyTorch without CUDA.
void* current_stream(int device) {
  using Function = AOTITorchError(std::int32_t, void**);
  static Function* const function = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<Function*>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (function == nullptr || function(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("blockscale: PyTorch did not give its current CUDA stream");
  }
  return stream;
}

std::string list(torch::headeronly::IntHeaderOnlyArrayRef numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

bool has_contiguous_rows(Entry tensor) {
  const int64_t last = tensor.dim() - 1;
  return tensor.stride(last) == 1 || tensor.size(last) == 1 || tensor.whole().numel() == 0;
}

// A packed weight's tensors are all of integer types, so that casts leave them alone.
bool holds_float32(Entry tensor) {
  return tensor.scalar_type() == ScalarType::Float || tensor.scalar_type() == ScalarType::Int;
}

}  // namespace

Call::Call(const char* operation, const Tensor& anchor) : operation_(operation) {
  if (!anchor.is_cuda()) {
    context_.threads = static_cast<int>(torch::stable::get_num_threads());
    return;
  }
  context_.device_type = DeviceType::kCuda;
  context_.device_index = anchor.get_device_index();
  context_.stream = current_stream(context_.device_index);
  context_.warn = [](const char* message) { aoti_torch_warn("linear", "blockscale", 0, message); };
  context_.allocate_scratch = [this](std::size_t bytes) {
    return scratch_.emplace(allocate({static_cast<int64_t>(bytes)}, ScalarType::Byte)).data_ptr();
  };
}

Call::Call(const char* operation, const Tensor& anchor, bool constant_weights)
    : Call(operation, anchor) {
  context_.constant_weights = constant_weights;
}

Tensor Call::allocate(const std::vector<int64_t>& shape, ScalarType type) const {
  std::vector<int64_t> strides(shape.size(), 1);
  for (std::size_t dim = shape.size(); dim > 1; --dim)
    strides[dim - 2] = strides[dim - 1] * std::max<int64_t>(shape[dim - 1], 1);
  const bool is_cuda = context_.device_type == DeviceType::kCuda;
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status = aoti_torch_empty_strided(
      std::ssize(shape), shape.data(), strides.data(),
      torch::stable::detail::to<std::int32_t>(torch::stable::detail::from(type)),
      is_cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
      is_cuda ? context_.device_index : -1, &handle);
  if (status != AOTI_TORCH_SUCCESS)
    throw AllocationError("PyTorch could not allocate shape " + list(shape));
  return Tensor(handle);
}

void Call::require(bool condition, const char* name, const char* rule, Entry tensor) const {
  if (condition) return;
  throw std::invalid_argument(std::string(operation_) + ": " + name + " must " + rule +
                              ", got shape " + list(tensor.whole().sizes()) + " and strides " +
                              list(tensor.whole().strides()));
}

void* Call::data(const char* name, Entry tensor, int dimensions) const {
  const bool is_here =
      context_.device_type == DeviceType::kCuda
          ? tensor.whole().is_cuda() && tensor.whole().get_device_index() == context_.device_index
          : tensor.whole().is_cpu();
  require(is_here, name, "be on the device of the other tensors", tensor);
  require(tensor.dim() == dimensions, name, "have the operator's number of dimensions", tensor);
  return tensor.whole().data_ptr();
}

std::uint8_t* Call::bytes(const char* name, Entry tensor, int dimensions) const {
  const ScalarType type = tensor.scalar_type();
  require(type == ScalarType::Byte || type == ScalarType::Float8_e4m3fn, name, "be uint8", tensor);
  return static_cast<std::uint8_t*>(data(name, tensor, dimensions));
}

DType Call::float_type(const char* name, Entry tensor) const {
  require(has_contiguous_rows(tensor), name, "have contiguous rows", tensor);
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  if (type == ScalarType::Half) return DType::kFloat16;
  require(type == ScalarType::Float, name, "be bfloat16, float16 or float32", tensor);
  return DType::kFloat32;
}

MutableMatrixView Call::matrix(const char* name, Entry tensor) const {
  return {data(name, tensor, 2), float_type(name, tensor), tensor.size(0), tensor.size(1),
          tensor.stride(0)};
}

Entry Call::flattened(const char* name, const Tensor& tensor) const {
  const int64_t last = tensor.dim() - 1;
  require(last >= 0 && tensor.is_contiguous(), name, "be contiguous, with a dimension", tensor);
  int64_t rows = 1;
  for (int64_t dim = 0; dim < last; ++dim) rows *= tensor.size(dim);
  Entry matrix(tensor);
  matrix.shape_ = {rows, tensor.size(last)};
  return matrix;
}

Entry Call::unflattened(const char* name, Entry tensor, int64_t rows, int64_t columns) const {
  int64_t count = 0;
  require(tensor.dim() == 1 && !__builtin_mul_overflow(rows, columns, &count) &&
              tensor.size(0) == count && has_contiguous_rows(tensor),
          name, kPackedRule, tensor);
  tensor.shape_ = {rows, columns};
  return tensor;
}

MutableMatrixView Call::row(const char* name, Entry tensor) const {
  if (!tensor) return {};
  return {data(name, tensor, 1), float_type(name, tensor), 1, tensor.size(0), 0};
}

BasicRowScales<Access::kWrite> Call::row_scales(const char* name, Entry tensor,
                                                int64_t rows) const {
  if (!tensor) return {};
  auto* values = static_cast<float*>(data(name, tensor, 1));
  const int64_t count = tensor.size(0);
  require(holds_float32(tensor) && (count == 1 || count == rows), name,
          "have one float32 multiplier, or one a row", tensor);
  return {values, count == 1 ? 0 : tensor.stride(0)};
}

MutableQuantizedView Call::quantized(const char* name, Format format, Entry codes, Entry scales,
                                     Entry global_scale) const {
  MutableQuantizedView view{
      .format = format, .codes = bytes(name, codes, 2), .scales = bytes(name, scales, 2)};
  view.rows = codes.size(0);
  view.columns = codes.size(1) * 2;
  require(has_contiguous_rows(codes), name, "have contiguous rows", codes);
  require(scales.size(0) == view.rows && scales.size(1) * block_size(format) == view.columns, name,
          "have a scale for each block", scales);
  view.code_row_stride = codes.stride(0);
  view.scale_row_stride = scales.stride(0);
  view.scale_column_stride = scales.stride(1);
  view.global_scale = row_scales(name, global_scale, view.rows);
  return view;
}

MutablePackedView Call::packed(const char* name, Format format, bool for_fp8, Entry tensor,
                               int64_t rows, int64_t columns) const {
  const MutablePackedView view{format, rows, columns, bytes(name, tensor, 1),
                               for_fp8 ? InputFormat::kFp8 : InputFormat::kBf16};
  require(tensor.size(0) == packed_bytes(context_.device_type, format, rows, columns) &&
              has_contiguous_rows(tensor),
          name, kPackedRule, tensor);
  return view;
}

MutableFp8View Call::fp8(const char* name, Entry codes, Entry scales,
                         const Blocking& blocking) const {
  MutableFp8View view{.codes = bytes(name, codes, 2), .matrices = blocking.matrices};
  view.scale_type = holds_float32(scales) ? ScaleType::kFloat32 : ScaleType::kE8m0;
  view.scales =
      view.scale_type == ScaleType::kFloat32 ? data(name, scales, 2) : bytes(name, scales, 2);
  view.rows = codes.size(0);
  view.columns = codes.size(1);
  require(has_contiguous_rows(codes), name, "have contiguous rows", codes);
  const auto blocks = [](int64_t size, int64_t block) {
    return block > 0 && block <= 128 ? (size + block - 1) / block : -1;
  };
  require(blocking.matrices > 0 &&
              scales.size(0) ==
                  blocking.matrices * blocks(view.rows / blocking.matrices, blocking.rows) &&
              scales.size(1) == blocks(view.columns, blocking.columns),
          name, "have a scale for each block", scales);
  view.code_row_stride = codes.stride(0);
  view.scale_row_stride = scales.stride(0);
  view.scale_column_stride = scales.stride(1);
  view.block_rows = static_cast<int>(blocking.rows);
  view.block_columns = static_cast<int>(blocking.columns);
  return view;
}

IdView Call::ids(const char* name, Entry tensor, int64_t rows, int64_t columns) const {
  if (!tensor) return {};
  const void* numbers = data(name, tensor, 2);
  const bool is_long = tensor.scalar_type() == ScalarType::Long;
  require((is_long || tensor.scalar_type() == ScalarType::Int) && tensor.size(0) == rows &&
              tensor.size(1) == columns && has_contiguous_rows(tensor),
          name, "have contiguous rows of int32 or int64, in the shape of the weights", tensor);
  return {numbers, is_long ? IdType::kInt64 : IdType::kInt32, tensor.stride(0)};
}

const std::int32_t* Call::numbers(const char* name, Entry tensor, int64_t count) const {
  return tensor
             ? static_cast<std::int32_t*>(contiguous(name, tensor.whole(), ScalarType::Int, count))
             : nullptr;
}

template <class T>
Rows<T> Call::rows(const char* name, Entry tensor, int64_t count, int64_t columns) const {
  auto* first = static_cast<T*>(data(name, tensor, 2));
  require(tensor.scalar_type() == (sizeof(T) == 1 ? ScalarType::Byte : ScalarType::Int) &&
              (count < 0 || tensor.size(0) == count) && (columns < 0 || tensor.size(1) == columns),
          name, "have the operator's type and shape", tensor);
  require(has_contiguous_rows(tensor), name, "have contiguous rows", tensor);
  return {first, tensor.size(0), tensor.size(1), tensor.size(0) > 1 ? tensor.stride(0) : 0};
}
template Rows<std::uint8_t> Call::rows(const char*, Entry, int64_t, int64_t) const;
template Rows<std::int32_t> Call::rows(const char*, Entry, int64_t, int64_t) const;

int64_t Call::step(const char* name, Entry tensor, int64_t count) const {
  if (!tensor || tensor.axis() < 0) return 0;
  require(tensor.whole().dim() > tensor.axis() && tensor.whole().size(tensor.axis()) == count, name,
          "have an entry for each group", tensor);
  return count > 1 ? tensor.whole().stride(tensor.axis()) : 0;
}

MutableScaleBytes Call::scale_bytes(const char* name, const Tensor& tensor) const {
  return {bytes(name, tensor, 3), tensor.size(1), tensor.size(2),  tensor.stride(1),
          tensor.stride(2),       tensor.size(0), tensor.stride(0)};
}

void* Call::contiguous(const char* name, const Tensor& tensor, ScalarType type,
                       int64_t count) const {
  require(tensor.scalar_type() == type && tensor.numel() == count && tensor.is_contiguous(), name,
          "be contiguous, with the operator's type and size", tensor);
  return data(name, tensor, static_cast<int>(tensor.dim()));
}

}  // namespace blockscale::bindings
