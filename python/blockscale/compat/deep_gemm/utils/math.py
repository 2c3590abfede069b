"""Rounding, and the quantizers with DeepGEMM's floor under a block's largest value."""

import torch
from torch import Tensor

from blockscale import quantize_fp8
from blockscale.compat.deep_gemm._runtime import not_offered

_AMAX_FLOOR = 1e-4


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Rounds magnitudes up to powers of two, from 2^-126 to 2^127."""
    exponents = (x.float().abs().view(torch.int32) - 1 >> 23) + 1
    return (exponents.clamp(1, 254) << 23).view(torch.float32)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    if use_packed_ue8m0:
        raise not_offered("per_token_cast_to_fp8", "Blackwell's packed scales")
    q = quantize_fp8(x, block=(1, gran_k), pow2_scales=use_ue8m0, amax_floor=_AMAX_FLOOR)
    return q.data, q.scales


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    q = quantize_fp8(x, block=(gran_k, gran_k), pow2_scales=use_ue8m0, amax_floor=_AMAX_FLOOR)
    return q.data, q.scales
