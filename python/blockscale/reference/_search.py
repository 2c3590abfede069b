"""The search for FP4's block scales, which tries every one."""

import torch
from torch import Tensor

from blockscale._checks import FLOAT32_MAX
from blockscale.reference._numbers import E2M1, decode, encode, floor_log2


def _normalizer(largest: Tensor) -> Tensor:
    """The power of two that brings it near 1."""
    exponent = floor_log2(largest.double().clamp(2.0**-127, 2.0**126))
    return torch.ldexp(torch.ones_like(largest, dtype=torch.float64), -exponent).float()


def best_scales(
    blocks: Tensor,
    importance: Tensor | None,
    plain: Tensor,
    top: Tensor,
    scale_values: list[float],
    global_scale: Tensor,
) -> Tensor:
    """For each of `blocks`, the byte up to `top` with the least error. The last value is NaN."""
    sizes = blocks.abs()
    weights = sizes.new_ones(sizes.shape[-2:])
    if importance is not None:
        weights = importance.detach().float().view(weights.shape)
    is_valid = (sizes.isfinite() & weights.isfinite() & (weights >= 0)).all(-1)
    is_valid &= global_scale.isfinite() & (global_scale > 0)
    unit = _normalizer(sizes.amax(-1))
    weights = weights * _normalizer(weights.amax(-1, keepdim=True))
    best, least = plain, torch.full_like(unit, torch.inf)
    for byte in reversed(range(len(scale_values) - 1)):
        is_tried = is_valid & (top >= byte)
        if not is_tried.any():
            continue
        step = torch.full_like(global_scale, scale_values[byte]) * global_scale
        multiplier = step.reciprocal().clamp(max=FLOAT32_MAX)
        codes = decode(encode(sizes * multiplier[..., None], E2M1), E2M1).float()
        misses = sizes * unit[..., None] - codes * (step * unit)[..., None]
        error = sum((misses * misses * weights).unbind(-1), torch.zeros_like(unit))
        is_better = is_tried & ((error < least) | ((error == least) & (plain == byte)))
        best, least = torch.where(is_better, byte, best), torch.where(is_better, error, least)
    return torch.where(is_valid, best, len(scale_values) - 1)
