"""The paged cache. A page has 576 bytes of values for each entry, then 8 of scales for each."""

import torch
from torch import Tensor

from blockscale._checks import (
    INDEX_TYPES,
    MOST_ROWS,
    bad,
    check_choice,
    check_count,
    check_device,
    check_fits,
    check_floats,
    check_tensor,
    is_integer,
)
from blockscale._native import operator
from blockscale._tensors.matrices import as_matrix

ENTRY_SIZE = 512
ENTRY_BYTES = 584
PAGE_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)
_VALUE_BYTES = 576

_gather_cache = operator("attention_gather_cache")
_write_cache = operator("attention_write_cache")


def check_page_size(operation: str, page_size: int) -> None:
    if not is_integer(page_size):
        raise bad(operation, "page_size", "be an integer", page_size)
    check_choice(operation, "page_size", page_size, PAGE_SIZES)


def new_cache(
    pages: int, page_size: int = 64, *, device: torch.device | str | int | None = None
) -> Tensor:
    """Zeros of uint8 [pages, page_size, 1, 584], with pages a multiple of 576 bytes apart."""
    check_page_size("attention.new_cache", page_size)
    check_count("attention.new_cache", "pages", pages, 0, MOST_ROWS // page_size)
    stride = -(-page_size * ENTRY_BYTES // _VALUE_BYTES) * _VALUE_BYTES
    memory = torch.zeros(pages * stride, dtype=torch.uint8, device=device)
    shape = (pages, page_size, 1, ENTRY_BYTES)
    return memory.as_strided(shape, (stride, ENTRY_BYTES, ENTRY_BYTES, 1))


def check_cache(operation: str, name: str, cache: Tensor) -> None:
    """The operators take a cache as it is. Engines that have no head dimension may leave it out."""
    check_tensor(operation, name, cache, (torch.uint8,))
    shape = cache.shape
    if tuple(shape[2:]) not in ((1, ENTRY_BYTES), (ENTRY_BYTES,)) or shape[1] not in PAGE_SIZES:
        rule = "have shape [pages, page_size, 1, 584], with a power of two from 2 to 256 a page"
        raise bad(operation, name, rule, cache)
    if shape[0] > 0 and (cache.stride(1), cache.stride(-1)) != (ENTRY_BYTES, 1):
        raise ValueError(
            f"{operation}: {name} must have contiguous pages, got strides {list(cache.stride())}"
        )


def write_cache(cache: Tensor, entries: Tensor, slots: Tensor) -> None:
    """Quantizes entries [T, 512], already normalized and rotated, into their slots.

    A slot is page * page_size + offset. One outside the cache is skipped.
    """
    operation = "attention.write_cache"
    check_cache(operation, "cache", cache)
    check_floats(operation, "entries", entries)
    check_fits(operation, "entries", entries, (*entries.shape[:-1], ENTRY_SIZE), cache.device)
    check_fits(operation, "slots", slots, entries.shape[:-1], cache.device, INDEX_TYPES)
    _write_cache(cache, as_matrix(entries), slots.reshape(-1, 1))


def gather_cache(cache: Tensor, slots: Tensor) -> Tensor:
    """The entries in those slots, bfloat16 [*slots.shape, 512]. One outside the cache is zeros."""
    operation = "attention.gather_cache"
    check_cache(operation, "cache", cache)
    check_tensor(operation, "slots", slots, INDEX_TYPES)
    check_device(operation, "slots", slots, cache.device)
    out = cache.new_empty((slots.numel(), ENTRY_SIZE), dtype=torch.bfloat16)
    _gather_cache(out, cache, slots.reshape(-1, 1))
    return out.view(*slots.shape, ENTRY_SIZE)
