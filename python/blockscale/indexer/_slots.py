"""Selection for ragged tokens, from raw queries to the slots that sparse attention reads."""

import torch
from torch import Tensor

from blockscale._checks import (
    INDEX_TYPES,
    bad,
    check_choice,
    check_count,
    check_device,
    check_fits,
    check_tensor,
)
from blockscale._native import operator
from blockscale._ops.products import as_index
from blockscale._tensors.matrices import with_contiguous_rows
from blockscale.indexer._arguments import as_table, result
from blockscale.indexer._cache import KEY_SIZE, as_pages
from blockscale.indexer._select import MOST_BYTES, MOST_SELECTED

_NAME = "select_slots"
_WORKSPACE_BYTES = 512 << 20

_select_slots = operator(_NAME)


def _queries(q: Tensor, weights: Tensor, rope: Tensor) -> tuple[Tensor, ...]:
    check_tensor(_NAME, "q", q, (torch.bfloat16,))
    if q.dim() != 3 or q.shape[-1] != KEY_SIZE:
        raise bad(_NAME, "q", "have shape [T, heads, 128]", q)
    check_fits(_NAME, "weights", weights, q.shape[:2], q.device)
    check_tensor(_NAME, "rope", rope, (torch.float32,))
    check_device(_NAME, "rope", rope, q.device)
    if rope.dim() != 2:
        raise bad(_NAME, "rope", "have shape [positions, 64]", rope)
    return with_contiguous_rows(q), with_contiguous_rows(weights), with_contiguous_rows(rope)


def _column(name: str, numbers: Tensor, q: Tensor) -> Tensor:
    check_fits(_NAME, name, numbers, q.shape[:1], q.device, INDEX_TYPES)
    return numbers[:, None]


def _lengths(given: Tensor | None, q: Tensor) -> Tensor:
    if given is None:
        return q.new_empty(q.shape[:1], dtype=torch.int32)
    check_fits(_NAME, "lengths_out", given, q.shape[:1], q.device, (torch.int32,))
    return given


def select_slots(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    positions: Tensor,
    block_table: Tensor,
    max_len: int,
    k: int,
    *,
    rope: Tensor,
    requests: Tensor | None = None,
    window_slots: Tensor | None = None,
    ratio: int = 4,
    slot_table: Tensor | None = None,
    page_size: int | None = None,
    precision: str = "exact",
    workspace_bytes: int = _WORKSPACE_BYTES,
    out: Tensor | None = None,
    lengths_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's best k keys, as int32 slots [T, k], then -1, and their number [T].

    `q` is bfloat16 [T, heads, 128] and `weights` [T, heads], as their projections give them. The
    call rotates q by `rope`, quantizes it, and scales the weights. A token at position p sees the
    first (p + 1) // ratio keys of its request, at most `max_len`, and none if its window slot is
    negative. Slots are those of a cache with `page_size` entries a page, through `slot_table`, or
    else those of `cache`.
    """
    queries = _queries(q, weights, rope)
    count, device = q.shape[0], q.device
    tokens = (
        _column("positions", positions, q),
        None if requests is None else as_index(_NAME, "requests", requests, count, device),
        None if window_slots is None else _column("window_slots", window_slots, q),
    )
    pages = as_pages(_NAME, cache)
    check_device(_NAME, "cache", cache, device)
    table = as_table(_NAME, block_table, device)
    check_count(_NAME, "max_len", max_len, 0)
    check_count(_NAME, "k", k, 0, MOST_SELECTED)
    check_count(_NAME, "ratio", ratio, 1)
    page_size = cache.shape[1] if page_size is None else page_size
    check_count(_NAME, "page_size", page_size, 1)
    if slot_table is None and page_size != cache.shape[1]:
        raise bad(_NAME, "page_size", f"be {cache.shape[1]} unless slot_table is given", page_size)
    slot_pages = table if slot_table is None else as_table(_NAME, slot_table, device, "slot_table")
    check_choice(_NAME, "precision", precision, ("exact", "fast"))
    check_count(_NAME, "workspace_bytes", workspace_bytes, 1, MOST_BYTES)
    lists = result(_NAME, "out", out, (count, k), torch.int32, device), _lengths(lengths_out, q)
    keys = pages, table, max_len, ratio, slot_pages, page_size
    _select_slots(*lists, *queries, *tokens, *keys, precision == "fast", workspace_bytes)
    return lists
