"""The same mathematics in plain PyTorch. It calls no native code, and may synchronize.

Values and products are float64. The quantizers' rules are defined in float32, and so are these.
"""

from blockscale.reference import attention, hyper, indexer, v4
from blockscale.reference._linear import (
    batched_linear,
    grouped_linear,
    indexed_linear,
    linear,
    masked_linear,
    multi_linear,
    padded_linear,
    prenorm_linear,
)
from blockscale.reference._moe import masked_moe, moe, route, routed_moe
from blockscale.reference._quantize import dequantize, quantize_fp8, quantize_mxfp4, quantize_nvfp4
from blockscale.reference._rmsnorm import rmsnorm, rmsnorm_quantize_fp8, rmsnorm_quantize_nvfp4
from blockscale.reference._swizzle import swizzle_scales, unswizzle_scales

__all__ = [
    "attention",
    "batched_linear",
    "dequantize",
    "grouped_linear",
    "hyper",
    "indexed_linear",
    "indexer",
    "linear",
    "masked_linear",
    "masked_moe",
    "moe",
    "multi_linear",
    "padded_linear",
    "prenorm_linear",
    "quantize_fp8",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "rmsnorm",
    "rmsnorm_quantize_fp8",
    "rmsnorm_quantize_nvfp4",
    "route",
    "routed_moe",
    "swizzle_scales",
    "unswizzle_scales",
    "v4",
]
