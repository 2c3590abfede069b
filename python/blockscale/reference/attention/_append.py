"""Appending, in two passes: all tokens save their state, and then entries are pooled."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blockscale._checks import MOST_ROWS
from blockscale.reference._quantize import quantize_fp8
from blockscale.reference._rmsnorm import rmsnorm
from blockscale.reference.attention._cache import page_parts, places, write_cache

_KEY_SIZE = 128


def _entries(values: Tensor, weight: Tensor, angles: Tensor, eps: float) -> Tensor:
    """The norm and RoPE, each rounded to bfloat16."""
    entries = rmsnorm(values, weight, eps)[0].bfloat16().double()
    cosines, sines = angles.double().chunk(2, 1)
    a, b = entries[:, -64::2], entries[:, -63::2]
    entries[:, -64:] = torch.stack([a * cosines - b * sines, a * sines + b * cosines], 2).flatten(1)
    return entries.bfloat16()


def _write_keys(cache: Tensor, keys: Tensor, slots: Tensor) -> None:
    exists, place = places(cache, slots)
    quantized = quantize_fp8(keys[exists], pow2_scales=True, amax_floor=1e-4)
    codes, scales = page_parts(cache, _KEY_SIZE)
    codes[place] = quantized.data.view(torch.uint8)
    scales[place] = quantized.scales.view(-1).view(torch.uint8).view(-1, 4)


def _saved_row(state: Tensor, table: list[list[int]], request: int, position: int) -> Tensor | None:
    index, offset = divmod(position, state.shape[1])
    if not (0 <= request < len(table) and 0 <= index < len(table[request])):
        return None
    page = table[request][index]
    return state[page, offset] if 0 <= page < len(state) else None


def _pool(terms: list[Tensor | None], ratio: int, width: int) -> Tensor:
    """The rows of the entry's own tokens come last. Those before them give their first halves."""
    pairs = [
        row.view(2, -1, width)[:, i // ratio] for i, row in enumerate(terms) if row is not None
    ]
    u, z = torch.stack(pairs).double().unbind(1)
    return (z.softmax(0) * u).sum(0)


def _compress(
    given: Sequence[Tensor], live: Tensor, positions: Tensor, requests: Tensor
) -> tuple[Tensor, Tensor]:
    """Saves the state. Returns the tokens that complete an entry, and their pools."""
    product, ape, weight, state, table, state_slots, _, _ = given
    ratio, width = len(ape), len(weight)
    u, z = product[live].chunk(2, 1)
    rows = torch.cat([u, z + ape[positions % ratio]], 1)
    exists, place = places(state, state_slots[live])
    state[place] = rows[exists]

    stamps = list(zip(requests.tolist(), positions.tolist(), strict=True))
    fresh, pages = dict(zip(stamps, rows, strict=True)), table.tolist()
    completes = (positions + 1) % ratio == 0
    pools = rows.new_full((int(completes.sum()), width), math.nan, dtype=torch.float64)
    for entry, token in enumerate(completes.nonzero().flatten().tolist()):
        request, last = stamps[token]
        terms = [
            fresh[request, p] if (request, p) in fresh else _saved_row(state, pages, request, p)
            for p in range(last + 1 - ratio * ape.shape[1] // width, last + 1)
        ]
        pools[entry] = _pool(terms, ratio, width)
    return completes, pools.bfloat16()


def append(
    positions: Tensor,
    rope: Tensor,
    *,
    requests: Tensor | None = None,
    window_slots: Tensor | None = None,
    window: Sequence[Tensor] | None = None,
    compressor: Sequence[Tensor] | None = None,
    indexer: Sequence[Tensor] | None = None,
    norm_eps: float = 1e-6,
) -> None:
    is_live = (positions >= 0) & (positions < MOST_ROWS)
    if window_slots is not None:
        is_live &= window_slots[: len(positions)] >= 0
    live = is_live.nonzero().flatten()
    positions, requests = positions[live].long(), live if requests is None else requests[live]

    def entries(values: Tensor, weight: Tensor, at: Tensor) -> Tensor:
        return _entries(values, weight, rope[at.clamp(max=len(rope) - 1)], norm_eps)

    if window is not None:
        assert window_slots is not None
        kv, weight, cache = window
        write_cache(cache, entries(kv[live], weight, positions), window_slots[live])
    for given, write in ((compressor, write_cache), (indexer, _write_keys)):
        if given is not None:
            _, ape, weight, *_, cache, slots = given
            completes, pools = _compress(given, live, positions, requests)
            firsts = positions[completes] + 1 - len(ape)
            write(cache, entries(pools, weight, firsts), slots[live][completes])
