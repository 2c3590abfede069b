"""Loads the native library.

Its operators take matrices and write into tensors that the caller allocates, so tracing them needs
no shape rules. Codes and one-byte scales travel as uint8: the stable ABI lacks their types.
"""

from pathlib import Path

import torch

_LIBRARY = Path(__file__).with_name("libblockscale_torch.so")
if not _LIBRARY.exists():
    raise ImportError(f"{_LIBRARY} is missing: run ./dev build, or install the package with pip")
torch.ops.load_library(str(_LIBRARY))

ops = torch.ops.blockscale

FORMAT_NUMBERS = {"nvfp4": 0, "mxfp4": 1}
FP8_NUMBERS = {(1, 128): 2, (128, 128): 3, (1, 32): 4, (32, 32): 5}  # by block

_TENSOR_OPERATORS = (
    "check_packable",
    "dequantize_fp4",
    "dequantize_fp8",
    "gather_cache",
    "grouped_linear",
    "linear",
    "moe",
    "pack",
    "paged_indexer",
    "prenorm_linear",
    "quantize_fp8",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "rmsnorm_quantize_fp8",
    "rmsnorm_quantize_nvfp4",
    "route",
    "swizzle_scales",
    "top_k",
    "unpack",
    "unpaged_indexer",
    "unswizzle_scales",
    "write_cache",
)
for _name in _TENSOR_OPERATORS:
    torch.library.register_fake(f"blockscale::{_name}", lambda *_: None)
