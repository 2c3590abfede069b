"""The paged cache of keys. A page has the codes of its keys, then four bytes of scales for each."""

import torch
from torch import Tensor

from blockscale._checks import (
    INDEX_TYPES,
    bad,
    check_choice,
    check_count,
    check_device,
    check_fits,
    check_floats,
    check_not_negative,
    check_tensor,
)
from blockscale._native import operator
from blockscale._tensors.matrices import as_matrix
from blockscale._tensors.qtensor import QTensor

KEY_SIZE = 128
PAGE_KEYS = 64
PAGE_SIZES = (32, PAGE_KEYS)
SCALE_BYTES = 4
_KEY_BYTES = {"fp8": KEY_SIZE + SCALE_BYTES, "mxfp4": KEY_SIZE // 2 + SCALE_BYTES}

_gather_cache = operator("gather_cache")
_write_cache = operator("write_cache")


def check_page_size(operation: str, page_size: int) -> None:
    check_count(operation, "page_size", page_size, 1)
    check_choice(operation, "page_size", page_size, PAGE_SIZES)


def new_cache(
    pages: int,
    *,
    format: str = "fp8",
    page_size: int = PAGE_KEYS,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """Zeros of uint8 [pages, page_size, 1, 132], or 68 for "mxfp4"."""
    check_page_size("new_cache", page_size)
    check_count("new_cache", "pages", pages, 0, (1 << 31) // page_size)
    check_choice("new_cache", "format", format, _KEY_BYTES)
    return torch.zeros((pages, page_size, 1, _KEY_BYTES[format]), dtype=torch.uint8, device=device)


def as_pages(operation: str, cache: Tensor) -> Tensor:
    """The cache as [pages, bytes]. Engines that have no head dimension may leave it out."""
    check_tensor(operation, "cache", cache, (torch.uint8,))
    keys = [(*one, size) for size in _KEY_BYTES.values() for one in ((1,), ())]
    if tuple(cache.shape[2:]) not in keys or cache.shape[1] not in PAGE_SIZES:
        raise bad(
            operation, "cache", "have shape [pages, 32 or 64, 1, 132], or 68 for MXFP4", cache
        )
    size = cache.shape[-1]
    if cache.shape[0] > 0 and (cache.stride(1), cache.stride(-1)) != (size, 1):
        raise ValueError(
            f"{operation}: cache must have contiguous pages, got strides {list(cache.stride())}"
        )
    return cache.view(cache.shape[0], cache.shape[1] * size)


def write_cache(
    cache: Tensor,
    keys: Tensor,
    slots: Tensor,
    *,
    pow2_scales: bool = True,
    amax_floor: float = 1e-4,
) -> None:
    """Quantizes keys [T, 128] into their slots, page * page_size + position % page_size.

    A slot outside the cache is skipped. The options are `quantize_fp8`'s; an MXFP4 cache gets what
    `quantize_mxfp4` gives.
    """
    pages = as_pages("write_cache", cache)
    check_floats("write_cache", "keys", keys)
    check_fits("write_cache", "keys", keys, (*keys.shape[:-1], KEY_SIZE), cache.device)
    check_fits("write_cache", "slots", slots, keys.shape[:-1], cache.device, INDEX_TYPES)
    check_choice("write_cache", "pow2_scales", pow2_scales, (False, True))
    check_not_negative("write_cache", "amax_floor", amax_floor)
    _write_cache(pages, as_matrix(keys), slots.reshape(-1, 1), pow2_scales, amax_floor)


def gather_cache(cache: Tensor, slots: Tensor) -> QTensor:
    """The keys in those slots, [*slots.shape, 128]. A slot outside the cache gives zeros."""
    pages = as_pages("gather_cache", cache)
    check_tensor("gather_cache", "slots", slots, INDEX_TYPES)
    check_device("gather_cache", "slots", slots, cache.device)
    size = cache.shape[-1] - SCALE_BYTES
    codes, scales = (cache.new_empty((slots.numel(), each)) for each in (size, SCALE_BYTES))
    _gather_cache(codes, scales, pages, slots.reshape(-1, 1))
    if size < KEY_SIZE:
        return QTensor(
            "mxfp4", codes.view(*slots.shape, size), scales.view(*slots.shape, SCALE_BYTES)
        )
    codes = codes.view(*slots.shape, size).view(torch.float8_e4m3fn)
    return QTensor("fp8", codes, scales.view(-1).view(torch.float32).view(*slots.shape, 1))
