"""RMSNorm, and the quantizers after it."""

import torch
from torch import Tensor

from blockscale._tensors.qtensor import QTensor
from blockscale.reference._quantize import quantize_fp8, quantize_nvfp4


def rmsnorm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The normalized rows and inv_rms, in float64. x + residual is stored in `residual`."""
    if residual is not None:
        x = x.float() + residual.float()
        residual.copy_(x)
    values = x.double()
    inv_rms = (values.square().sum(-1) / max(x.shape[-1], 1) + eps).rsqrt()
    values = values * inv_rms[..., None]
    return values if weight is None else values * weight.double(), inv_rms


def _spoil_rows(values: Tensor) -> Tensor:
    values = values.float()
    return torch.where(values.isfinite().all(-1, keepdim=True), values, torch.nan)


def rmsnorm_quantize_nvfp4(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    divisor: float = 6 * 448,
    *,
    residual: Tensor | None = None,
) -> tuple[QTensor, Tensor]:
    values, inv_rms = rmsnorm(x, weight, eps, residual=residual)
    return quantize_nvfp4(_spoil_rows(values), global_scale="row", divisor=divisor), inv_rms.float()


def rmsnorm_quantize_fp8(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    pow2_scales: bool = False,
    amax_floor: float = 1e-10,
    residual: Tensor | None = None,
) -> tuple[QTensor, Tensor]:
    values, inv_rms = rmsnorm(x, weight, eps, residual=residual)
    return quantize_fp8(
        _spoil_rows(values), pow2_scales=pow2_scales, amax_floor=amax_floor
    ), inv_rms.float()
