"""Block-scaled low-precision inference kernels for Hopper GPUs and CPUs."""

from blockscale import distributed, hf, indexer, reference
from blockscale._activation import SwiGLU
from blockscale._experts import Experts
from blockscale._grouped import batched_linear, grouped_linear, indexed_linear, masked_linear
from blockscale._linear import linear
from blockscale._module import Linear
from blockscale._moe import masked_moe, moe, moe_workspace_bytes
from blockscale._options import BuildInfo, Options, build_info, get_options, options, set_options
from blockscale._pack import PackedWeight, pack
from blockscale._qtensor import QTensor
from blockscale._quantize import (
    quantize_fp8,
    quantize_mxfp4,
    quantize_nvfp4,
    rmsnorm_quantize_fp8,
    rmsnorm_quantize_nvfp4,
)
from blockscale._route import route
from blockscale._swizzle import swizzle_scales, unswizzle_scales
from blockscale.checkpoint import Checkpoint

__version__ = "0.1.0"

__all__ = [
    "BuildInfo",
    "Checkpoint",
    "Experts",
    "Linear",
    "Options",
    "PackedWeight",
    "QTensor",
    "SwiGLU",
    "batched_linear",
    "build_info",
    "distributed",
    "get_options",
    "grouped_linear",
    "hf",
    "indexed_linear",
    "indexer",
    "linear",
    "masked_linear",
    "masked_moe",
    "moe",
    "moe_workspace_bytes",
    "options",
    "pack",
    "quantize_fp8",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "reference",
    "rmsnorm_quantize_fp8",
    "rmsnorm_quantize_nvfp4",
    "route",
    "set_options",
    "swizzle_scales",
    "unswizzle_scales",
]
