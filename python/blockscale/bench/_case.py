"""What a benchmark case is, and what comes of it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Call:
    """A function and its inputs, which are pytrees of tensors."""

    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    turns: list[tuple[Any, ...]] | None = None  # inputs to rotate over, in place of copies


@dataclasses.dataclass(frozen=True)
class Workload:
    ours: Call
    peers: dict[str, Call]
    # Takes our result, and returns its error against the reference.
    error: Callable[[Any], float]
    tolerance: float
    moved_bytes: int
    flops: int = 0
    times_the_host: bool = False  # in eager calls, and not the kernels in a graph


@dataclasses.dataclass(frozen=True)
class Case:
    operation: str
    variant: str
    shape: tuple[int, ...]  # tokens first
    prepare: Callable[[torch.device], Workload]


@dataclasses.dataclass(frozen=True)
class Result:
    operation: str
    variant: str
    shape: tuple[int, ...]
    error: float
    passed: bool
    us: float
    tb_per_s: float
    tflop_per_s: float
    floor_share: float | None  # only on a GPU whose floor is known
    peer_us: dict[str, float]


def random_values(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)
