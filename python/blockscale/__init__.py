"""Block-scaled low-precision inference kernels for Hopper GPUs and CPUs."""

from blockscale import _old_paths as _old_paths
from blockscale import attention, checks, distributed, hf, hyper, indexer, reference, v4
from blockscale._ops.activation import Activation, GeGLU, ReLU2, SwiGLU
from blockscale._ops.experts_module import Experts
from blockscale._ops.grouped import (
    batched_linear,
    grouped_linear,
    indexed_linear,
    masked_linear,
    padded_linear,
)
from blockscale._ops.linear import linear, multi_linear
from blockscale._ops.linear_module import BatchedLinear, Linear
from blockscale._ops.moe import masked_moe, moe, moe_workspace_bytes, routed_moe
from blockscale._ops.prenorm import prenorm_linear
from blockscale._ops.quantize import (
    quantize_fp8,
    quantize_mxfp4,
    quantize_nvfp4,
    rmsnorm_quantize_fp8,
    rmsnorm_quantize_nvfp4,
)
from blockscale._ops.route import route
from blockscale._ops.router import Router
from blockscale._ops.swizzle import swizzle_scales, unswizzle_scales
from blockscale._options import (
    BuildInfo,
    Options,
    build_info,
    get_options,
    options,
    set_options,
    uses_hopper_kernels,
)
from blockscale._tensors.formats import FORMATS, Format
from blockscale._tensors.pack import PackedWeight, pack
from blockscale._tensors.qtensor import QTensor
from blockscale.checkpoint import Checkpoint

__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "Activation",
    "BatchedLinear",
    "BuildInfo",
    "Checkpoint",
    "Experts",
    "Format",
    "GeGLU",
    "Linear",
    "Options",
    "PackedWeight",
    "QTensor",
    "ReLU2",
    "Router",
    "SwiGLU",
    "attention",
    "batched_linear",
    "build_info",
    "checks",
    "distributed",
    "get_options",
    "grouped_linear",
    "hf",
    "hyper",
    "indexed_linear",
    "indexer",
    "linear",
    "masked_linear",
    "masked_moe",
    "moe",
    "moe_workspace_bytes",
    "multi_linear",
    "options",
    "pack",
    "padded_linear",
    "prenorm_linear",
    "quantize_fp8",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "reference",
    "rmsnorm_quantize_fp8",
    "rmsnorm_quantize_nvfp4",
    "route",
    "routed_moe",
    "set_options",
    "swizzle_scales",
    "unswizzle_scales",
    "uses_hopper_kernels",
    "v4",
]
