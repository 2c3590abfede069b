// Argument checks. A message names the operation, the rule and the value received.
#pragma once

#include <sstream>
#include <stdexcept>

#include "blockscale/context.h"
#include "blockscale/views.h"

namespace blockscale {

// The addresses that a view spans, gaps included.
struct Extent {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
};

Extent extent(const MatrixView& view);
Extent extent(const PackedView& view, DeviceType device_type);
bool overlaps(const Extent& extent, const QuantizedView& view);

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

  void shape(const char* name, Format format, std::int64_t rows, std::int64_t columns) const;

  void view(const char* name, const MatrixView& view) const;
  void view(const char* name, const QuantizedView& view) const;
  void view(const char* name, const PackedView& view) const;

  // An output must also give each element a place of its own.
  void view(const char* name, const MutableMatrixView& view) const;
  void view(const char* name, const MutableQuantizedView& view) const;

  template <class View>
  void has_shape(const char* name, const View& view, std::int64_t rows,
                 std::int64_t columns) const {
    require(view.rows == rows && view.columns == columns, name, " must have shape [", rows, ", ",
            columns, "], got [", view.rows, ", ", view.columns, "]");
  }

  void has_format(const char* name, Format got, Format format) const;

 private:
  void dimensions(const char* name, std::int64_t rows, std::int64_t columns) const;

  const char* operation_;
};

}  // namespace blockscale
