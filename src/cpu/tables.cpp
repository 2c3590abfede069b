#include "cpu/tables.h"

#include "core/formats.h"

namespace blockscale::cpu {
namespace {

ValueTables make_tables(Format format) {
  ValueTables tables{};
  for (int byte = 0; byte < 256; ++byte) {
    tables.scales[byte] = block_scale_to_float(format, byte);
    for (int code = 0; code < 16; ++code) {
      const float value = e2m1_to_float(code) * block_scale_to_float(format, byte);
      tables.floats[byte][code] = value;
      tables.bf16[byte][code] = float_to_bf16(value);
      tables.low_bytes[byte][code] = float_to_bf16(value) & 0xFF;
      tables.high_bytes[byte][code] = float_to_bf16(value) >> 8;
    }
  }
  return tables;
}

}  // namespace

const ValueTables& value_tables(Format format) {
  return with_format(format, []<class F>(F) -> const ValueTables& {
    static const ValueTables tables = make_tables(F::kFormat);
    return tables;
  });
}

}  // namespace blockscale::cpu
