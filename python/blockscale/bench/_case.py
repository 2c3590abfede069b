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
    finish: Callable[[Any], Any] | None = None  # gives the result our form, outside the timing


@dataclasses.dataclass(frozen=True)
class Rival:
    """One way in which another library computes a case. Its fastest way is its figure."""

    peer: str
    form: str
    adapt: Callable[..., Call]  # takes the workload's operands
    # Compiles its kernels, if they need that. It is pickled to another process.
    warm: Callable[[torch.device], None] | None
    tolerance: float
    warm_bytes: int = 0  # of device memory, where that is much

    @property
    def label(self) -> str:
        return f"{self.peer} ({self.form})" if self.form else self.peer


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
    measures_memory: bool = False
    operands: tuple[Any, ...] = ()  # in plain layouts, for the rivals


@dataclasses.dataclass(frozen=True)
class Case:
    operation: str
    variant: str
    shape: tuple[int, ...]  # tokens first
    prepare: Callable[[torch.device], Workload]
    rivals: tuple[Rival, ...] = ()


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
    # These three are by the rivals' labels.
    rival_us: dict[str, float]
    rival_errors: dict[str, float]
    rival_failures: dict[str, str]
    extra_bytes: int | None  # one call's peak of GPU memory beyond its inputs, result included


def random_values(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)
