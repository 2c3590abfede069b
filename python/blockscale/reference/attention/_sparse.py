"""Sparse attention. Only a prepared q is rounded to bfloat16."""

import math
from typing import Any

import torch
from torch import Tensor

from blockscale.reference._rmsnorm import rmsnorm
from blockscale.reference.attention._cache import gather_cache

_ROTARY_SIZE = 64
_CHUNK_ENTRIES = 1 << 16  # gathered at once, at 4 KiB each


def derive_slots(
    page_table: Tensor,
    page_size: int,
    positions: Tensor,
    requests: Tensor | None = None,
    *,
    ratio: int = 1,
    window: int | None = 128,
) -> Tensor:
    """The lists that `sparse` derives from a page table: int64 [T, the longest], padded with -1."""
    device = positions.device
    rows = torch.arange(len(positions), device=device) if requests is None else requests.long()
    ends = (positions.long().clamp(-1, 1 << 30) + 1) // ratio
    starts = torch.zeros_like(ends) if window is None else (ends - window).clamp(min=0)
    counts = (ends.clamp(max=page_table.shape[1] * page_size) - starts).clamp(min=0)
    counts *= (rows >= 0) & (rows < len(page_table))
    steps = torch.arange(max(counts.tolist(), default=0), device=device)
    is_seen = steps < counts[:, None]
    entries = (starts[:, None] + steps) * is_seen
    pages = page_table[rows[:, None] * is_seen, entries // page_size].long()
    return torch.where(is_seen & (pages >= 0), pages * page_size + entries % page_size, -1)


def _numbered(cache: Tensor, slots: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The entries that the lists name, and the lists as rows of those, with -1 for none."""
    is_plain = cache.dtype == torch.bfloat16
    exists = (slots >= 0) & (slots < len(cache) * (1 if is_plain else cache.shape[1]))
    if lengths is not None:
        exists &= torch.arange(slots.shape[1], device=slots.device) < lengths[:, None]
    named, numbers = slots[exists].long().unique(return_inverse=True)
    rows = torch.full(slots.shape, -1, device=slots.device).masked_scatter(exists, numbers)
    return cache[named] if is_plain else gather_cache(cache, named), rows


def _turned(heads: Tensor, rope: Tensor | None, positions: Tensor | None, direction: int) -> Tensor:
    if rope is None or positions is None:
        raise ValueError("attention.sparse: prepare_q and unrotate need rope and positions")
    cosines, sines = rope[positions.long().clamp(0, len(rope) - 1)].double()[:, None].chunk(2, 2)
    a, b = heads[..., -_ROTARY_SIZE::2], heads[..., 1 - _ROTARY_SIZE :: 2]
    pairs = [a * cosines - direction * b * sines, direction * a * sines + b * cosines]
    return torch.cat([heads[..., :-_ROTARY_SIZE], torch.stack(pairs, 3).flatten(2)], 2)


def _attend(q: Tensor, entries: Tensor, rows: Tensor, scale: float) -> tuple[Tensor, ...]:
    """The result without a sink, the lse and the largest logits. The last entry is zeros."""
    seen = entries[rows].double()
    logits = (q.double() @ seen.mT * scale).masked_fill(rows[:, None] < 0, -math.inf)
    return logits.softmax(2) @ seen, logits.logsumexp(2), logits.amax(2)


def sparse(
    q: Tensor,
    cache: Tensor,
    slots: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    sink: Tensor | None = None,
    scale: float = 512**-0.5,
    return_lse: bool = False,
    page_table: Tensor | None = None,
    ratio: int = 1,
    window: int | None = 128,
    extra_page_table: Tensor | None = None,
    extra_ratio: int = 128,
    extra_window: int | None = None,
    positions: Tensor | None = None,
    requests: Tensor | None = None,
    window_slots: Tensor | None = None,
    rope: Tensor | None = None,
    prepare_q: bool = False,
    norm_eps: float = 1e-6,
    unrotate: bool = False,
    return_max_logits: bool = False,
) -> Any:
    entries = q.new_empty((0, q.shape[2]))
    rows = torch.full((len(q), 1), -1, device=q.device)  # so that no list is without a column
    for source, given, cuts, table, step, last in (
        (cache, slots, lengths, page_table, ratio, window),
        (extra_cache, extra_slots, extra_lengths, extra_page_table, extra_ratio, extra_window),
    ):
        if source is None:
            continue
        if given is None:
            if table is None or positions is None:
                raise ValueError("attention.sparse: give slots, or a page table and positions")
            size = source.shape[1]
            given = derive_slots(table, size, positions, requests, ratio=step, window=last)
        named, numbers = _numbered(source, given, cuts)
        rows = torch.cat([rows, torch.where(numbers < 0, -1, numbers + len(entries))], 1)
        entries = torch.cat([entries, named])
    entries = torch.cat([entries, entries.new_zeros((1, q.shape[2]))])
    if window_slots is not None:
        rows = rows.masked_fill(window_slots[:, None] < 0, -1)
    if prepare_q:
        q = _turned(rmsnorm(q, None, norm_eps)[0], rope, positions, 1).bfloat16()

    count = max(_CHUNK_ENTRIES // rows.shape[1], 1)
    chunks = zip(q.split(count), rows.split(count), strict=True)
    parts = [_attend(heads, entries, lists, scale) for heads, lists in chunks]
    out, lse, max_logits = (torch.cat(each) for each in zip(*parts, strict=True))
    if sink is not None:
        out = out * (lse - sink.double()).sigmoid()[..., None]
    if unrotate:
        out = _turned(out, rope, positions, -1)
    out = out.masked_fill((rows < 0).all(1)[:, None, None], 0)
    others = [lse] * return_lse + [max_logits] * return_max_logits
    return (out, *others) if others else out
