// Argument checks. A message names the operation, the rule and the value received.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <variant>

#include "blockscale/context.h"
#include "blockscale/route.h"
#include "blockscale/views.h"

namespace blockscale {

// The addresses that a view spans, gaps included.
struct Extent {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
};

// A view stands for this many matrices.
struct Stacking {
  std::int64_t count = 1;
  Steps steps;
};

struct Shape {
  std::int64_t rows;
  std::int64_t columns;
};

struct Axis {
  int64_t size;
  int64_t stride;
};

Extent grid_extent(const void* data, int64_t element_size, std::initializer_list<Axis> axes);
Extent extent(const void* data, std::int64_t count, std::int64_t element_size);
Extent extent(const MatrixView& view, const Stacking& stacking = {});
Extent extent(const PackedView& view, DeviceType device_type, const Stacking& stacking = {});
Extent extent(const IdView& view, Shape shape);
bool overlaps(const Extent& extent, const QuantizedView& view, const Stacking& stacking = {});
bool overlaps(const Extent& extent, const Fp8View& view, const Stacking& stacking = {});

template <class... Views>
bool overlaps(const Extent& other, const std::variant<Views...>& operand, DeviceType device_type,
              const Stacking& stacking) {
  return std::visit(
      [&]<class View>(const View& view) {
        if constexpr (std::is_same_v<View, PackedView>) {
          return other.overlaps(extent(view, device_type, stacking));
        } else if constexpr (std::is_same_v<View, MatrixView>) {
          return other.overlaps(extent(view, stacking));
        } else {
          return overlaps(other, view, stacking);
        }
      },
      operand);
}

class Checks {
 public:
  Checks(const char* operation, const Context& context);

  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (condition) return;
    std::ostringstream message;
    message << operation_ << ": ";
    (message << ... << parts);
    throw std::invalid_argument(message.str());
  }

  void memory(const char* name, const void* data, std::int64_t count, int alignment) const;
  void dimensions(const char* name, std::int64_t rows, std::int64_t columns) const;
  void shape(const char* name, Format format, std::int64_t rows, std::int64_t columns) const;

  void view(const char* name, const MatrixView& view) const;
  void view(const char* name, const QuantizedView& view) const;
  void view(const char* name, const Fp8View& view) const;
  void view(const char* name, const PackedView& view) const;
  void view(const char* name, const IdView& view, Shape shape) const;

  template <class... Views>
  Shape operand(const char* name, const std::variant<Views...>& operand) const {
    return std::visit(
        [&](const auto& each) {
          view(name, each);
          return Shape{each.rows, each.columns};
        },
        operand);
  }

  // An empty stack has no first matrix, so its view need not point anywhere.
  template <class... Views>
  Shape stack(const char* name, const std::variant<Views...>& first,
              const Stacking& stacking) const {
    const Steps& steps = stacking.steps;
    const std::int64_t least = std::min({steps.data, steps.scales, steps.global_scale});
    require(least >= 0, name, " must not have a negative step, got ", least);
    return std::visit(
        [&]<class View>(const View& each) {
          stacking.count > 0 ? view(name, each) : dimensions(name, each.rows, each.columns);
          require(!std::is_same_v<View, PackedView> || each.rows == 0 || steps.data % 16 == 0, name,
                  " must have a step that is a multiple of 16, got ", steps.data);
          return Shape{each.rows, each.columns};
        },
        first);
  }

  // An output must also give each element a place of its own.
  void view(const char* name, const MutableMatrixView& view) const;
  void view(const char* name, const MutableQuantizedView& view) const;
  void view(const char* name, const MutableFp8View& view) const;
  void output_stack(const char* name, const MutableMatrixView& first, std::int64_t count,
                    std::int64_t step) const;

  template <class View>
  void has_shape(const char* name, const View& view, std::int64_t rows,
                 std::int64_t columns) const {
    require(view.rows == rows && view.columns == columns, name, " must have shape [", rows, ", ",
            columns, "], got [", view.rows, ", ", view.columns, "]");
  }

  void has_format(const char* name, Format got, Format format) const;
  void packed_for(const char* name, Format format, InputFormat input_format) const;

 private:
  template <class View>
  void codes_and_scales(const char* name, const View& view, int scale_alignment) const;
  template <class View>
  void distinct_places(const char* name, const View& view, std::int64_t row_bytes,
                       Shape scales) const;

  const char* operation_;
};

}  // namespace blockscale
