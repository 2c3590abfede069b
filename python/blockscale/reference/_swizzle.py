"""The tiled layout of scales."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad


def _swap_tile_axes(padded: Tensor, inner: tuple[int, int, int]) -> Tensor:
    """Plain bands are [4, 32, tiles, 4], and swizzled ones [tiles, 32, 4, 4]."""
    bands = padded.reshape(*padded.shape[:-2], padded.shape[-2] // 128, *inner, 4)
    return bands.transpose(-4, -2).reshape(padded.shape)


def swizzle_scales(scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    plain = scales.view(torch.uint8)
    rows, columns = plain.shape[-2:]
    if offsets is None:
        padded = pad(plain, (0, -columns % 4, 0, -rows % 128))
        return _swap_tile_axes(padded, (4, 32, padded.shape[-1] // 4)).view(scales.dtype)
    ends = offsets.clamp(0, rows).cummax(0).values.tolist()
    parts = [swizzle_scales(plain[begin:end]) for begin, end in itertools.pairwise(ends)]
    spare = (rows + 127 * len(parts)) // 128 * 128 - sum(map(len, parts))
    return torch.cat([*parts, plain.new_zeros(spare, columns + -columns % 4)]).view(scales.dtype)


def unswizzle_scales(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    plain = _swap_tile_axes(swizzled.view(torch.uint8), (swizzled.shape[-1] // 4, 32, 4))
    return plain[..., :rows, :columns].contiguous().view(swizzled.dtype)
