"""The bytes of the attention's cache."""

import torch
from torch import Tensor

from blockscale.reference._numbers import E4M3, E8M0, decode
from blockscale.reference._quantize import _fp8_parts

_CODES, _VALUE_BYTES, _SCALE_BYTES, _BLOCK = 448, 576, 8, 64


def new_cache(
    pages: int, page_size: int = 64, *, device: torch.device | str | int | None = None
) -> Tensor:
    size = page_size * (_VALUE_BYTES + _SCALE_BYTES)
    memory = torch.zeros((pages, size + -size % _VALUE_BYTES), dtype=torch.uint8, device=device)
    return torch.unflatten(memory[:, :size], 1, (page_size, 1, _VALUE_BYTES + _SCALE_BYTES))


def page_parts(cache: Tensor, value_bytes: int) -> tuple[Tensor, Tensor]:
    """Views of the values and of the scales, each [pages, page_size, bytes]."""
    size = cache.shape[1]
    pages = cache.flatten(1)
    values, scales = pages[:, : size * value_bytes], pages[:, size * value_bytes :]
    return torch.unflatten(values, 1, (size, -1)), torch.unflatten(scales, 1, (size, -1))


def places(cache: Tensor, slots: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Which slots exist, and the pages and offsets of those."""
    size = cache.shape[1]
    exists = (slots >= 0) & (slots < len(cache) * size)
    inside = slots[exists].long()
    return exists, (inside // size, inside % size)


def write_cache(cache: Tensor, entries: Tensor, slots: Tensor) -> None:
    exists, place = places(cache, slots)
    plain, rotary = entries[exists].split([_CODES, 64], 1)
    codes, powers = _fp8_parts(plain, (1, _BLOCK), pow2_scales=True, amax_floor=1e-4)
    exponents = (powers.view(torch.int32) >> 23).to(torch.uint8)
    values, scales = page_parts(cache, _VALUE_BYTES)
    values[place] = torch.cat([codes, rotary.bfloat16().contiguous().view(torch.uint8)], 1)
    scales[place] = torch.nn.functional.pad(exponents, (0, 1))


def gather_cache(cache: Tensor, slots: Tensor) -> Tensor:
    """In bfloat16, like the kernels' result: it holds what write_cache stores exactly."""
    exists, place = places(cache, slots)
    values, scales = (part[place] for part in page_parts(cache, _VALUE_BYTES))
    powers = decode(scales[:, : _CODES // _BLOCK], E8M0).repeat_interleave(_BLOCK, 1)
    plain = (decode(values[:, :_CODES], E4M3) * powers).bfloat16()
    entries = plain.new_zeros((*slots.shape, 512))
    entries[exists] = torch.cat([plain, values.view(torch.bfloat16)[:, _CODES // 2 :]], 1)
    return entries
