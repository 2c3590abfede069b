"""Appends tokens to a layer's caches. docs/attention-cache.md has the mathematics."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from blockscale._checks import (
    FLOAT_TYPES,
    INDEX_TYPES,
    MOST_ROWS,
    bad,
    check_choice,
    check_count,
    check_device,
    check_fits,
    check_not_negative,
    check_tensor,
)
from blockscale._native import operator
from blockscale._tensors.matrices import as_aligned_matrix, check_writable, with_contiguous_rows
from blockscale.attention._cache import ENTRY_SIZE, PAGE_SIZES, check_cache, check_page_size
from blockscale.indexer._cache import KEY_SIZE, PAGE_KEYS, SCALE_BYTES

_OPERATION = "attention.append"
_ROTARY_SIZE = 64
_KEY_BYTES = KEY_SIZE + SCALE_BYTES
# The columns of a product and of the state, by an entry's width and the ratio.
_COLUMNS = {ENTRY_SIZE: {4: 4 * ENTRY_SIZE, 128: 2 * ENTRY_SIZE}, KEY_SIZE: {4: 4 * KEY_SIZE}}

_append = operator("attention_append")


class Window(NamedTuple):
    """What becomes a token's own entry, and the cache that it goes to."""

    kv: Tensor  # [T, 512], before its norm
    norm_weight: Tensor  # [512]
    cache: Tensor


class Compressor(NamedTuple):
    """The layer's, or the indexer's. C is 2048 at ratio 4, 1024 at 128, and 512 for the indexer."""

    product: Tensor  # float32 [T, C]: wkv x, then wgate x
    ape: Tensor  # float32 [ratio, C / 2]
    norm_weight: Tensor  # [512], or [128] for the indexer
    state: Tensor  # float32 [pages, page_size, C]
    state_table: Tensor  # int32 [requests, pages]: finds the rows that earlier calls saved
    state_slots: Tensor  # [T]: where each token's row is saved
    cache: Tensor
    slots: Tensor  # [T]: where the entry goes that a token completes


def new_state(
    pages: int,
    ratio: int,
    *,
    width: int = ENTRY_SIZE,
    page_size: int | None = None,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """A compressor's state, as zeros. The indexer's has a `width` of 128.

    By default a page holds 4 tokens at ratio 4, and 8 at ratio 128.
    """
    operation = "attention.new_state"
    check_choice(operation, "width", width, _COLUMNS)
    check_choice(operation, "ratio", ratio, _COLUMNS[width])
    page_size = min(ratio, 8) if page_size is None else page_size
    check_page_size(operation, page_size)
    check_count(operation, "pages", pages, 0, MOST_ROWS // page_size)
    shape = (pages, page_size, _COLUMNS[width][ratio])
    return torch.zeros(shape, dtype=torch.float32, device=device)


class _Batch:
    """The positions settle the device and the number of tokens for all other arguments."""

    def __init__(self, positions: Tensor) -> None:
        check_tensor(_OPERATION, "positions", positions, INDEX_TYPES)
        if positions.dim() != 1:
            raise bad(_OPERATION, "positions", "have shape [T]", positions)
        self._tokens, self._device = positions.shape[0], positions.device

    def _check(self, name: str, value: Tensor, dtypes: Collection[torch.dtype]) -> None:
        check_tensor(_OPERATION, name, value, dtypes)
        check_device(_OPERATION, name, value, self._device)

    def per_token(
        self, name: str, value: Tensor, dtypes: Collection[torch.dtype], *columns: int
    ) -> Tensor:
        self._check(name, value, dtypes)
        if value.dim() == 0 or value.shape[1:] != columns or value.shape[0] < self._tokens:
            rule = f"have shape {[self._tokens, *columns]}, or more rows"
            raise bad(_OPERATION, name, rule, value)
        return as_aligned_matrix(value) if columns else value

    def rope(self, rope: Tensor) -> Tensor:
        self._check("rope", rope, (torch.float32,))
        if rope.shape[1:] != (_ROTARY_SIZE,) or rope.shape[0] == 0:
            raise bad(_OPERATION, "rope", "have shape [positions, 64], with a position", rope)
        return as_aligned_matrix(rope)

    def _norm_weight(self, part: str, weight: Tensor, width: int) -> Tensor:
        check_fits(_OPERATION, f"{part}.norm_weight", weight, (width,), self._device)
        return as_aligned_matrix(weight[None])[0]

    def _cache(self, part: str, cache: Tensor, width: int) -> Tensor:
        name = f"{part}.cache"
        self._check(name, cache, (torch.uint8,))
        if width == ENTRY_SIZE:
            check_cache(_OPERATION, name, cache)
        elif tuple(cache.shape[1:]) not in ((PAGE_KEYS, 1, _KEY_BYTES), (PAGE_KEYS, _KEY_BYTES)):
            raise bad(_OPERATION, name, "be FP8, of shape [pages, 64, 1, 132]", cache)
        return cache

    def _state(self, part: str, state: Tensor, columns: int) -> Tensor:
        name = f"{part}.state"
        self._check(name, state, (torch.float32,))
        if state.shape[2:] != (columns,) or state.shape[1] not in PAGE_SIZES:
            shape = f"[pages, page_size, {columns}]"
            rule = f"have shape {shape}, with a power of two from 2 to 256 a page"
            raise bad(_OPERATION, name, rule, state)
        check_writable(_OPERATION, name, state)
        return state

    def _table(self, part: str, table: Tensor) -> Tensor:
        self._check(f"{part}.state_table", table, (torch.int32,))
        if table.dim() != 2:
            raise bad(_OPERATION, f"{part}.state_table", "have shape [requests, pages]", table)
        return with_contiguous_rows(table)

    def window(self, window: Window | None) -> tuple[Tensor | None, ...]:
        if window is None:
            return (None,) * 3
        if not isinstance(window, Window):
            raise bad(_OPERATION, "window", "be a bs.attention.Window", type(window).__name__)
        return (
            self.per_token("window.kv", window.kv, FLOAT_TYPES, ENTRY_SIZE),
            self._norm_weight("window", window.norm_weight, ENTRY_SIZE),
            self._cache("window", window.cache, ENTRY_SIZE),
        )

    def compressor(
        self, part: str, given: Compressor | None, width: int
    ) -> tuple[Tensor | None, ...]:
        if given is None:
            return (None,) * 8
        if not isinstance(given, Compressor):
            raise bad(_OPERATION, part, "be a bs.attention.Compressor", type(given).__name__)
        self._check(f"{part}.ape", given.ape, (torch.float32,))
        shapes = [[ratio, columns // 2] for ratio, columns in _COLUMNS[width].items()]
        if list(given.ape.shape) not in shapes:
            rule = f"have shape {' or '.join(map(str, shapes))}"
            raise bad(_OPERATION, f"{part}.ape", rule, given.ape)
        columns = 2 * given.ape.shape[1]
        return (
            self.per_token(f"{part}.product", given.product, (torch.float32,), columns),
            as_aligned_matrix(given.ape),
            self._norm_weight(part, given.norm_weight, width),
            self._state(part, given.state, columns),
            self._table(part, given.state_table),
            self.per_token(f"{part}.state_slots", given.state_slots, INDEX_TYPES),
            self._cache(part, given.cache, width),
            self.per_token(f"{part}.slots", given.slots, INDEX_TYPES),
        )


def append(
    positions: Tensor,
    rope: Tensor,
    *,
    requests: Tensor | None = None,
    window_slots: Tensor | None = None,
    window: Window | None = None,
    compressor: Compressor | None = None,
    indexer: Compressor | None = None,
    norm_eps: float = 1e-6,
) -> None:
    """Writes the tokens' window entries and state, and the entries that they complete: one launch.

    A request's tokens are neighbours, in the order of their positions. Without `requests`, token t
    belongs to request t. A negative window slot or position marks padding, which writes nothing.
    """
    batch = _Batch(positions)
    check_not_negative(_OPERATION, "norm_eps", norm_eps)
    if requests is not None:
        requests = batch.per_token("requests", requests, (torch.int32,)).contiguous()
    if window_slots is not None:
        batch.per_token("window_slots", window_slots, INDEX_TYPES)
    elif window is not None:
        raise bad(_OPERATION, "window_slots", "be given with a window", window_slots)
    _append(
        positions,
        batch.rope(rope),
        requests,
        window_slots,
        *batch.window(window),
        *batch.compressor("compressor", compressor, ENTRY_SIZE),
        *batch.compressor("indexer", indexer, KEY_SIZE),
        norm_eps,
    )
