// The whole C++ API.
#pragma once

#include "blockscale/context.h"
#include "blockscale/linear.h"
#include "blockscale/options.h"
#include "blockscale/pack.h"
#include "blockscale/quantize.h"
#include "blockscale/views.h"
