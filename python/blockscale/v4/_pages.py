"""The caches of some sequences of equal length, and the tables and slots that find their rows.

Each sequence owns a ring of rows in each cache. Those of compressed entries never wrap. The others
hold just what a step reads and writes, so a step that fails leaves all that its repeat needs.
"""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

import blockscale as bs
from blockscale.v4._batch import Caches, Paged, Tokens
from blockscale.v4._config import Config
from blockscale.v4._weights import INDEXED_RATIO, KEY_SIZE

_WINDOW_PAGE = 64
_COMPRESSED_PAGE_TOKENS = 256


@dataclasses.dataclass
class _Ring:
    """Position p is in row (p - skipped) // ratio, around the ring."""

    page_size: int
    pages: int  # of one sequence
    ratio: int = 1
    kept: int | None = None  # if only so many last tokens of a step are written
    skipped: int = 0  # whole pages of those that were not

    @property
    def rows(self) -> int:
        return self.pages * self.page_size

    def skips(self, tokens: int) -> int:
        """Moves a long step's kept rows next to those that it reads, and so off them."""
        unwritten = 0 if self.kept is None else max(tokens - self.kept, 0)
        return unwritten - unwritten % self.page_size


def _pages(rows: int, page_size: int) -> int:
    return -(-rows // page_size)


def _rings(config: Config, max_len: int, span: int) -> dict[tuple[str, int], _Ring]:
    window = min(config.window - 1 + span, max_len)
    rings = {("window", 0): _Ring(_WINDOW_PAGE, _pages(window, _WINDOW_PAGE))}
    for ratio in sorted(set(config.ratios) - {0}):
        pages = _pages(max_len, _COMPRESSED_PAGE_TOKENS)
        rings["entries", ratio] = _Ring(_COMPRESSED_PAGE_TOKENS // ratio, pages, ratio)
        pooled, page_size = (2 * ratio, ratio) if ratio == INDEXED_RATIO else (ratio, 8)
        pages = min(2 * pooled // page_size + 1, _pages(max_len, page_size))
        rings["state", ratio] = _Ring(page_size, pages, kept=pooled)
    return rings


@dataclasses.dataclass(frozen=True)
class Memory:
    """One layer's, in the order of `Caches`."""

    ratio: int
    window: Tensor
    compressed: Tensor | None = None
    state: Tensor | None = None
    keys: Tensor | None = None
    key_state: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        every = (self.window, self.compressed, self.state, self.keys, self.key_state)
        return [tensor for tensor in every if tensor is not None]


class Pages:
    """A step appends up to `span` tokens to each sequence."""

    def __init__(
        self, config: Config, device: torch.device, batch: int, max_len: int, span: int
    ) -> None:
        self.batch, self.max_len, self.span, self.device = batch, max_len, span, device
        self.length = 0
        self._rings = _rings(config, max_len, span)
        self.layers = [self._new_memory(ratio) for ratio in config.ratios]
        self._sequences = torch.arange(batch, dtype=torch.int32, device=device)
        self._tables = {kind: self._table(ring) for kind, ring in self._rings.items()}
        self._ropes = {
            compresses: (config.compressed_rope if compresses else config.plain_rope).table(
                max_len, device
            )
            for compresses in {ratio > 0 for ratio in config.ratios}
        }
        # These have a row for each ring, so that a step's slots take four launches in all.
        facts = torch.tensor([(r.ratio, r.rows, 0) for r in self._rings.values()], device=device)
        self._ratios, self._rows, self._skipped = facts.T.contiguous()[..., None, None]
        self._first_rows = self._rows * self._sequences[:, None]

    def _new_memory(self, ratio: int) -> Memory:
        def size(*kind: str | int) -> tuple[int, int]:
            ring = next(ring for key, ring in self._rings.items() if key == kind)
            return self.batch * ring.pages, ring.page_size

        attention, device = bs.attention, self.device
        tensors = [attention.new_cache(*size("window", 0), device=device)]
        if ratio:
            pages, rows = size("state", ratio)
            tensors.append(attention.new_cache(*size("entries", ratio), device=device))
            tensors.append(attention.new_state(pages, ratio, page_size=rows, device=device))
        if ratio == INDEXED_RATIO:
            tensors.append(bs.indexer.new_cache(size("entries", ratio)[0], device=device))
            tensors.append(
                attention.new_state(pages, ratio, width=KEY_SIZE, page_size=rows, device=device)
            )
        return Memory(ratio, *tensors)

    def _table(self, ring: _Ring) -> Tensor:
        count = _pages(self.max_len, ring.page_size * ring.ratio)
        pages = torch.arange(count, dtype=torch.int32, device=self.device)
        turned = (pages - ring.skipped // ring.page_size) % ring.pages
        return self._sequences[:, None] * ring.pages + turned

    @property
    def nbytes(self) -> int:
        caches = [tensor for layer in self.layers for tensor in layer.tensors]
        tensors = [*caches, *self._tables.values(), *self._ropes.values()]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    def next_positions(self, tokens: int) -> Tensor:
        """[batch, tokens]"""
        positions = torch.arange(self.length, self.length + tokens, device=self.device)
        return positions.repeat(self.batch, 1)

    def step(self, positions: Tensor, max_len: int) -> Iterator[tuple[Tokens, Caches]]:
        """For each layer. With one token a sequence, nothing here depends on the host's length."""
        tokens = positions.shape[1]
        assert tokens <= self.span
        slots = dict(zip(self._rings, self._slots(positions).flatten(1), strict=True))
        requests = None if tokens == 1 else self._sequences[:, None].repeat(1, tokens).flatten()
        for layer in self.layers:
            kinds = [("window", 0), *[("entries", layer.ratio), ("state", layer.ratio)] * 2]
            caches = (
                Paged(tensor, self._tables[kind], slots[kind])
                for tensor, kind in zip(layer.tensors, kinds, strict=False)
            )
            rope = self._ropes[layer.ratio > 0]
            yield Tokens(positions.flatten(), requests, rope, max_len), Caches(*caches)

    def _slots(self, positions: Tensor) -> Tensor:
        """[rings, batch, tokens]"""
        tokens = positions.shape[1]
        long = [
            (place, ring.skips(tokens), tokens - ring.kept)
            for place, ring in enumerate(self._rings.values())
            if ring.kept is not None and tokens > ring.kept
        ]
        shifted = positions - self._skipped
        for place, skips, _ in long:
            shifted[place].sub_(skips)
        slots: Tensor = shifted // self._ratios % self._rows + self._first_rows
        for place, _, unwritten in long:
            slots[place, :, :unwritten].fill_(-1)
        return slots

    def advance(self, tokens: int) -> None:
        """After a step. Tables change in place, since a captured graph reads them."""
        for place, (kind, ring) in enumerate(self._rings.items()):
            if skips := ring.skips(tokens):
                ring.skipped += skips
                self._skipped[place].fill_(ring.skipped)
                self._tables[kind].copy_(self._table(ring))
        self.length += tokens
