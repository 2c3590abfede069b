// The whole C++ API.
#pragma once

#include "blockscale/attention.h"
#include "blockscale/context.h"
#include "blockscale/dequantize.h"
#include "blockscale/hyper.h"
#include "blockscale/indexer.h"
#include "blockscale/linear.h"
#include "blockscale/moe.h"
#include "blockscale/options.h"
#include "blockscale/pack.h"
#include "blockscale/prenorm.h"
#include "blockscale/quantize.h"
#include "blockscale/rmsnorm.h"
#include "blockscale/route.h"
#include "blockscale/swizzle.h"
#include "blockscale/views.h"
