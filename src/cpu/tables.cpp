#include "cpu/tables.h"

#include "core/numbers.h"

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
  static const ValueTables nvfp4 = make_tables(Format::kNvfp4);
  static const ValueTables mxfp4 = make_tables(Format::kMxfp4);
  return format == Format::kNvfp4 ? nvfp4 : mxfp4;
}

}  // namespace blockscale::cpu
