"""Quantizers and their inverse."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import FLOAT32_MAX, bad, check_choice, check_floats, check_search
from blockscale._tensors.formats import checked_block
from blockscale._tensors.matrices import expand_prefix
from blockscale._tensors.qtensor import QTensor
from blockscale.reference._numbers import (
    E2M1,
    E4M3,
    E8M0,
    ceil_log2,
    decode,
    divide,
    encode,
    floor_log2,
)
from blockscale.reference._search import best_scales

_SCALE_VALUES = {torch.float8_e4m3fn: E4M3, torch.float8_e8m0fnu: E8M0}


def _over_blocks(scales: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    """Each value's scale."""
    if block[0] > 1:
        scales = scales.repeat_interleave(block[0], -2)[..., : shape[-2], :]
    return scales.repeat_interleave(block[1], -1)[..., : shape[-1]]


def dequantize(q: QTensor) -> Tensor:
    """The values of `q`, in float64."""
    if q.format == "fp8":
        values = decode(q.data.view(torch.uint8), E4M3)
    else:
        values = decode(torch.stack([q.data & 15, q.data >> 4], -1).flatten(-2), E2M1)
    if q.scales.dtype == torch.float32:
        scales = q.scales.double()
    else:
        scales = decode(q.scales.view(torch.uint8), _SCALE_VALUES[q.scales.dtype])
    values *= _over_blocks(scales, q.block, q.shape)
    if q.global_scale is not None:
        values *= expand_prefix(q.global_scale.double(), q.shape)
    return values


def _blocks(operation: str, x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """[..., K / size, size] in float32, and each block's largest magnitude."""
    check_floats(operation, "x", x)
    if x.shape[-1] % size != 0:
        raise bad(operation, "x", f"have K a multiple of {size}", x)
    blocks = x.detach().float().unflatten(-1, (x.shape[-1] // size, size))
    return blocks, blocks.abs().amax(-1)


def _fp4_bytes(scaled: Tensor, has_codes: Tensor) -> Tensor:
    codes = (encode(scaled, E2M1) * has_codes[..., None]).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def quantize_mxfp4(
    x: Tensor,
    *,
    scale_rounding: str = "ceil",
    search: bool = False,
    importance: Tensor | None = None,
) -> QTensor:
    check_choice("quantize_mxfp4", "scale_rounding", scale_rounding, ("ceil", "floor"))
    blocks, amax = _blocks("quantize_mxfp4", x, 32)
    ceil = ceil_log2(divide(amax, 6).clamp(min=2.0**-127))
    exponent = ceil if scale_rounding == "ceil" else floor_log2(amax.clamp(min=2.0**-125)) - 2
    scales = torch.where(amax.isfinite(), exponent + 127, 255).to(torch.uint8)
    if check_search("quantize_mxfp4", x, search, importance):
        scales = best_scales(blocks, importance, scales, ceil + 127, E8M0, amax.new_ones(()))
    scaled = (blocks.double() / decode(scales, E8M0)[..., None]).float()
    return QTensor("mxfp4", _fp4_bytes(scaled, scales != 255), scales)


def _global_scale(x: Tensor, rule: str | float | Tensor, divisor: float) -> Tensor:
    if not isinstance(rule, str):
        return torch.as_tensor(rule, dtype=torch.float32, device=x.device)
    check_choice("quantize_nvfp4", "global_scale", rule, ("tensor", "row"))
    sizes = x.detach().float().abs().nan_to_num(0, 0)
    sizes = torch.nn.functional.pad(sizes if rule == "row" else sizes.flatten(), (0, 1), value=1e-8)
    return divide(sizes.amax(-1), divisor)


def quantize_nvfp4(
    x: Tensor,
    *,
    global_scale: str | float | Tensor = "tensor",
    divisor: float = 6 * 448,
    search: bool = False,
    importance: Tensor | None = None,
) -> QTensor:
    blocks, amax = _blocks("quantize_nvfp4", x, 16)
    chosen = _global_scale(x, global_scale, divisor)
    g = expand_prefix(chosen, amax.shape)
    scales = torch.where(amax.isfinite(), encode(amax / (6 * g), E4M3), 0x7F)
    if check_search("quantize_nvfp4", x, search, importance):
        scales = best_scales(blocks, importance, scales, scales.clamp(min=8) + 7, E4M3, g)
    s = decode(scales, E4M3).float()
    multiplier = (s * g).reciprocal().clamp(max=FLOAT32_MAX)
    return QTensor("nvfp4", _fp4_bytes(blocks * multiplier[..., None], s > 0), scales, chosen)


def _block_amax(sizes: Tensor, dim: int, block: int) -> Tensor:
    sizes = sizes.movedim(dim, -1)
    sizes = torch.cat([sizes, sizes.new_zeros((*sizes.shape[:-1], -sizes.shape[-1] % block))], -1)
    return torch.unflatten(sizes, -1, (sizes.shape[-1] // block, block)).amax(-1).movedim(-1, dim)


def quantize_fp8(
    x: Tensor,
    *,
    block: Sequence[int] = (1, 128),
    pow2_scales: bool = False,
    amax_floor: float = 1e-10,
) -> QTensor:
    check_floats("quantize_fp8", "x", x)
    pair = checked_block("quantize_fp8", "fp8", block)
    codes, scales = _fp8_parts(x, pair, pow2_scales, amax_floor)
    return QTensor("fp8", codes.view(torch.float8_e4m3fn), scales, None, pair)


def through_fp8(x: Tensor, columns: int, pow2_scales: bool = True) -> Tensor:
    """x in float64, after a product has quantized it with a scale for that many columns."""
    codes, scales = _fp8_parts(x, (1, columns), pow2_scales, amax_floor=1e-10)
    return decode(codes, E4M3) * _over_blocks(scales.double(), (1, columns), x.shape)


def _fp8_parts(
    x: Tensor, block: tuple[int, int], pow2_scales: bool, amax_floor: float
) -> tuple[Tensor, Tensor]:
    values = x.detach().float()
    amax = _block_amax(values.abs(), -1, block[1])
    if block[0] > 1:
        amax = _block_amax(amax, -2, block[0])
    scales = divide(amax.clamp(min=amax_floor), 448)
    if pow2_scales:
        powers = decode(ceil_log2(scales).clamp(-126, 127) + 127, E8M0).float()
        scales = torch.where(scales == 0, 0, powers)
    scales = torch.where(amax.isfinite(), scales, torch.nan).contiguous()
    each = _over_blocks(scales, block, x.shape)
    return encode(values * each.reciprocal().clamp(max=FLOAT32_MAX), E4M3) * each.isfinite(), scales
