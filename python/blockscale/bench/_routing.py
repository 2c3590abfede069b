"""The steps of an expert layer that peers leave to an engine. None of them is timed."""

import dataclasses

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Sorted:
    """A slot is a token's choice of one expert: an index into the flattened ids. All is int32."""

    slots: Tensor  # in the order of their experts
    places: Tensor  # of each slot in that order
    counts: Tensor  # of each expert's slots
    offsets: Tensor  # their running sum, from 0


def sort(ids: Tensor, experts: int) -> Sorted:
    slots = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=experts)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    return Sorted(slots.int(), slots.argsort().int(), counts.int(), offsets.int())


def align(ids: Tensor, experts: int, tile_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted slots in whole tiles, padded with one past the last; each tile's expert; and the
    padded length.
    """
    order, chosen = sort(ids, experts), ids.flatten()
    tiles = (order.counts + tile_rows - 1) // tile_rows
    owners = torch.repeat_interleave(tiles).int()
    shifts = (tiles.cumsum(0) - tiles) * tile_rows - order.offsets[:-1]
    padded = owners.new_full((len(owners) * tile_rows,), len(chosen))
    padded[order.places + shifts[chosen]] = torch.arange(len(chosen), device=ids.device).int()
    return padded, owners, owners.new_full((), len(padded))


def weighted_sum(results: Tensor, weights: Tensor) -> Tensor:
    """Of a row for each slot."""
    return torch.bmm(weights.to(results.dtype)[:, None], results.unflatten(0, weights.shape))[:, 0]
