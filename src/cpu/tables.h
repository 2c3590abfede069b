// Every FP4 value, by format, scale byte and code. A lookup decodes and scales in one step.
#pragma once

#include "blockscale/views.h"
#include "core/base.h"

namespace blockscale::cpu {

struct alignas(64) ValueTables {
  float floats[256][16];
  uint16_t bf16[256][16];  // which holds them exactly
  uint8_t low_bytes[256][16];
  uint8_t high_bytes[256][16];
  float scales[256];
};

const ValueTables& value_tables(Format format);

}  // namespace blockscale::cpu
