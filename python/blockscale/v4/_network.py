"""The layers between the embedding and the head."""

import dataclasses

import torch
from torch import Tensor

import blockscale as bs
from blockscale.v4._batch import Pending
from blockscale.v4._config import Config
from blockscale.v4._layer import Layer
from blockscale.v4._pages import Pages
from blockscale.v4._ranks import Ranks
from blockscale.v4._weights import STREAMS, Matrix, Mixing


@dataclasses.dataclass(frozen=True)
class Network:
    """Nothing here synchronizes, or checks an id."""

    config: Config
    ranks: Ranks
    embed: Tensor  # this rank's rows, like the head's
    hash_tables: Tensor | None  # int32 [vocabulary, hash layers, experts a token]
    layers: tuple[Layer, ...]
    hc_head: Mixing
    head: Matrix

    @property
    def device(self) -> torch.device:
        return self.embed.device

    def _streams(self, ids: Tensor) -> Tensor:
        copies = ids[:, None].expand(-1, STREAMS)
        if self.ranks.all_reduce is None:
            return self.embed[copies]
        own = ids - self.ranks.share(self.config.vocabulary).start
        inside = own.clamp(0, len(self.embed) - 1)
        rows = self.ranks.all_reduce(self.embed[inside].masked_fill_((own != inside)[:, None], 0))
        return rows[:, None].repeat(1, STREAMS, 1)

    def step(self, ids: Tensor, positions: Tensor, pages: Pages, max_len: int) -> Pending:
        """Of int64 ids and positions [batch, tokens]. The caller then advances the pages."""
        ids = ids.flatten()
        chosen = () if self.hash_tables is None else self.hash_tables[ids].unbind(1)
        hidden: Tensor | Pending = self._streams(ids)
        batches = pages.step(positions, max_len)
        for number, (layer, batch) in enumerate(zip(self.layers, batches, strict=True)):
            hidden = layer(hidden, *batch, chosen[number] if number < len(chosen) else None)
        assert isinstance(hidden, Pending)
        return hidden

    def own_logits(self, pending: Pending) -> Tensor:
        """This rank's columns."""
        w, config = self.hc_head, self.config
        x = bs.hyper.head(
            bs.hyper.post(*pending),
            w.fn,
            w.scale,
            w.base,
            norm_weight=w.norm,
            eps=config.hc_eps,
            norm_eps=config.norm_eps,
        )
        return bs.linear(x, self.head, out_dtype=torch.float32, constant_weights=True)

    def joined(self, columns: Tensor) -> Tensor:
        return columns if self.ranks.all_gather is None else self.ranks.all_gather(columns)

    def append(self, ids: Tensor, pages: Pages) -> Pending:
        """One step, of ids [batch, tokens]."""
        tokens = ids.shape[1]
        pending = self.step(ids, pages.next_positions(tokens), pages, pages.length + tokens)
        pages.advance(tokens)
        return pending

    def prefill(self, ids: Tensor, pages: Pages) -> Tensor:
        """Appends ids in as many steps as it takes, and gives the last tokens' own logits."""
        *early, last = ids.split(pages.span, 1)
        for chunk in early:
            self.append(chunk, pages)
        tokens = last.shape[1]
        pending = self.append(last, pages)
        return self.own_logits(
            Pending(*(part[tokens - 1 :: tokens].contiguous() for part in pending))
        )
