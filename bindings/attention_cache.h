// The attention's caches as views. They come in their nominal shapes, since a view that Python made
// would cost a microsecond.
#pragma once

#include "blockscale/attention_views.h"
#include "tensors.h"

namespace blockscale::bindings {

inline void require_device(const Call& call, const char* name, const Tensor& tensor) {
  const Context& context = call.context();
  call.require(context.device_type == DeviceType::kCuda
                   ? tensor.is_cuda() && tensor.get_device_index() == context.device_index
                   : tensor.is_cpu(),
               name, "be on the device of the other tensors", tensor);
}

// Strides count elements.
struct Pages {
  void* data;
  std::int64_t count;
  int rows;
  std::int64_t stride;
};

// [pages, rows, columns] or [pages, rows, 1, columns], in which each page is contiguous.
inline Pages to_pages(const Call& call, const char* name, const Tensor& tensor, ScalarType type,
                      std::int64_t columns) {
  require_device(call, name, tensor);
  const std::int64_t last = tensor.dim() - 1;
  call.require(tensor.scalar_type() == type && (last == 2 || (last == 3 && tensor.size(2) == 1)) &&
                   tensor.size(last) == columns && tensor.size(1) <= kMaxDimension,
               name, "have the operator's type and shape", tensor);
  call.require(tensor.numel() == 0 || (tensor.stride(last) == 1 &&
                                       (tensor.size(1) == 1 || tensor.stride(1) == columns)),
               name, "have contiguous pages", tensor);
  return {tensor.data_ptr(), tensor.size(0), static_cast<int>(tensor.size(1)),
          tensor.size(0) > 1 ? tensor.stride(0) : 0};
}

inline attention::MutableCacheView attention_cache(const Call& call, const char* name,
                                                   const Tensor& cache) {
  const Pages pages = to_pages(call, name, cache, ScalarType::Byte, attention::kEntryBytes);
  return {static_cast<std::uint8_t*>(pages.data), pages.count, pages.rows, pages.stride};
}

}  // namespace blockscale::bindings
