"""One-byte scales in the tiles of 128 x 4 that Blackwell's block-scaled GEMMs read."""

import math

import torch
from torch import Tensor

from blockscale._checks import bad, check_device, check_tensor, is_integer
from blockscale._native import operator

_BYTE_TYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e8m0fnu)

_swizzle_scales = operator("swizzle_scales")
_unswizzle_scales = operator("unswizzle_scales")


def _padded_shape(rows: int, columns: int, experts: int = 1) -> tuple[int, int]:
    return (rows + 127 * experts) // 128 * 128, (columns + 3) // 4 * 4


def swizzle_scales(scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """[..., R, C] to [..., R rounded up to 128, C rounded up to 4], tiled and padded with zeros.

    With `offsets`, int32 [E + 1] on the device, each expert's rows are padded and swizzled apart,
    one after the other. The result then has R + 127 * E rows, rounded down to 128.
    """
    check_tensor("swizzle_scales", "scales", scales, _BYTE_TYPES)
    if scales.dim() < 2:
        raise bad("swizzle_scales", "scales", "have shape [..., R, C]", scales)
    experts = 1
    if offsets is not None:
        check_tensor("swizzle_scales", "offsets", offsets, (torch.int32,))
        check_device("swizzle_scales", "offsets", offsets, scales.device)
        if offsets.dim() != 1 or offsets.shape[0] == 0:
            raise bad("swizzle_scales", "offsets", "have shape [E + 1]", offsets)
        if scales.dim() != 2:
            raise bad("swizzle_scales", "scales", "have shape [R, C] if there are offsets", scales)
        experts, offsets = offsets.shape[0] - 1, offsets.contiguous()
    *batch, rows, columns = scales.shape
    plain = scales.view(torch.uint8).reshape(math.prod(batch), rows, columns)
    out = plain.new_empty((*batch, *_padded_shape(rows, columns, experts)))
    _swizzle_scales(out, plain, offsets)
    return out.view(scales.dtype)


def unswizzle_scales(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `swizzle_scales` without offsets. One matrix may also come flat."""
    check_tensor("unswizzle_scales", "swizzled", swizzled, _BYTE_TYPES)
    for name, size in (("rows", rows), ("columns", columns)):
        if not is_integer(size) or size < 0:
            raise bad("unswizzle_scales", name, "be an integer, not negative", size)
    padded = _padded_shape(rows, columns)
    if swizzled.shape[-2:] != (padded if swizzled.dim() > 1 else (padded[0] * padded[1],)):
        rule = f"have shape [..., {padded[0]}, {padded[1]}] for {rows} rows of {columns}"
        raise bad("unswizzle_scales", "swizzled", rule, swizzled)
    batch = swizzled.shape[:-2]
    source = swizzled.view(torch.uint8).contiguous()
    out = source.new_empty((math.prod(batch), rows, columns))
    _unswizzle_scales(out, source)
    return out.view(*batch, rows, columns).view(swizzled.dtype)
