"""Tensor parallelism: a rank's share of a weight, and the collectives that join the results."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

import blockscale as bs
from blockscale.checks import bad
from blockscale.v4._config import BLOCK, Config
from blockscale.v4._weights import GROUP_HEADS

Collective = Callable[[Tensor], Tensor]
_Plain = TypeVar("_Plain", bound="Tensor | bs.QTensor")


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Both collectives are None for a lone rank."""

    rank: int = 0
    count: int = 1
    all_reduce: Collective | None = None
    all_gather: Collective | None = None  # joins the ranks' columns

    def share(self, size: int) -> slice:
        return slice(size // self.count * self.rank, size // self.count * (self.rank + 1))

    def rows(self, w: _Plain) -> _Plain:
        return w if self.count == 1 else cast(_Plain, _owned(w[self.share(len(w))]))

    def columns(self, w: _Plain) -> _Plain:
        if self.count == 1:
            return w
        if not isinstance(w, bs.QTensor):
            return cast(_Plain, _owned(w[:, self.share(w.shape[1])]))
        data, scales = (part[:, self.share(part.shape[1])] for part in (w.data, w.scales))
        return cast(_Plain, _owned(bs.QTensor(w.format, data, scales, w.global_scale, w.block)))

    def check_divides(self, config: Config) -> None:
        parts = {
            f"groups of {GROUP_HEADS} heads": config.heads // GROUP_HEADS,
            f"blocks of {BLOCK} in an expert's width": config.width // BLOCK,
            "ids of the vocabulary": config.vocabulary,
        }
        for name, size in parts.items():
            if size % self.count != 0:
                raise bad("v4.load", "group's size", f"divide the {size} {name}", self.count)


def _copy(part: Tensor) -> Tensor:
    """PyTorch lacks many kernels for the types of one byte."""
    raw = part.view(torch.uint8) if part.element_size() == 1 else part
    return raw.clone(memory_format=torch.contiguous_format).view(part.dtype)


def _owned(part: "Tensor | bs.QTensor") -> "Tensor | bs.QTensor":
    """A view would keep the whole weight alive."""
    if isinstance(part, Tensor):
        return _copy(part)
    scale = None if part.global_scale is None else _copy(part.global_scale)
    return bs.QTensor(part.format, _copy(part.data), _copy(part.scales), scale, part.block)


def _all_reduce(group: "dist.ProcessGroup", part: Tensor) -> Tensor:
    dist.all_reduce(part, group=group)
    return part


def _all_gather(group: "dist.ProcessGroup", part: Tensor) -> Tensor:
    ranks, (rows, columns) = dist.get_world_size(group), part.shape
    parts = part.new_empty((ranks * rows, columns))
    dist.all_gather_into_tensor(parts, part, group)
    return parts.view(ranks, rows, columns).transpose(0, 1).flatten(1)


def ranks_of(
    group: "dist.ProcessGroup | None", all_reduce: Collective | None, all_gather: Collective | None
) -> Ranks:
    for name, function in (("all_reduce", all_reduce), ("all_gather", all_gather)):
        if function is not None and (group is None or not callable(function)):
            raise bad("v4.load", name, "be callable, and come with a group", function)
    if group is None:
        return Ranks()
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise bad("v4.load", "group", "be a process group that includes this rank", group)
    return Ranks(
        dist.get_rank(group),
        dist.get_world_size(group),
        all_reduce or functools.partial(_all_reduce, group),
        all_gather or functools.partial(_all_gather, group),
    )
