"""Times calls side by side. docs/performance.md gives the method."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from blockscale.bench._case import Call

Timer = Callable[[], float]  # gives the microseconds of one call

_ROUNDS = 9
_ROTATED_BYTES = 400 << 20
_MAX_COPIES = 256
_CPU_ROUNDS = 101
_CPU_SECONDS, _BRIEF_CPU_SECONDS = 2.0, 0.1  # slow calls get fewer rounds
_BURST = 100


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in _pytree.tree_leaves(tree))


def copy_count(read_bytes: float) -> int:
    """Enough calls that none's inputs are in a cache when its turn comes again."""
    return min(max(math.ceil(_ROTATED_BYTES / read_bytes), 2), _MAX_COPIES)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps the padding between rows, which `clone` drops."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _copies(call: Call) -> list[tuple[Any, ...]]:
    if call.turns is not None:
        return call.turns
    count = copy_count(nbytes(call.inputs))
    return [call.inputs, *(_pytree.tree_map(_clone, call.inputs) for _ in range(count - 1))]


class _GraphTimer:
    def __init__(self, call: Call) -> None:
        # A graph does not keep its tensors alive, and the function may hold some, such as locks.
        self._call, self._copies = call, _copies(call)
        self._graph = torch.cuda.CUDAGraph()
        call.function(*call.inputs)
        self._graph.capture_begin()
        try:
            for inputs in self._copies:
                call.function(*inputs)
        finally:
            self._graph.capture_end()
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self()

    def __call__(self) -> float:
        start, stop = self._events
        start.record()
        self._graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / len(self._copies)


def _clock_timer(call: Call) -> Timer:
    copies = itertools.cycle(_copies(call))

    def run() -> float:
        inputs = next(copies)
        start = time.perf_counter()
        call.function(*inputs)
        return (time.perf_counter() - start) * 1e6

    run()
    return run


def _host_timer(call: Call, device: torch.device) -> Timer:
    """What an eager call takes to return. A burst is too short to fill a GPU's queue."""

    def burst() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(_BURST):
            call.function(*call.inputs)
        return (time.perf_counter() - start) * 1e6 / _BURST

    return burst


def make_timer(call: Call, device: torch.device, times_the_host: bool) -> Timer:
    """On a GPU, the current stream must not be the default one, which cannot be captured."""
    if times_the_host:
        return _host_timer(call, device)
    return _GraphTimer(call) if device.type == "cuda" else _clock_timer(call)


def microseconds(
    timers: list[Timer], device: torch.device, times_the_host: bool, is_brief: bool = False
) -> list[float]:
    """The timers take turns, so that a sinking clock or a machine's other load slows all alike."""
    least, most = (_ROUNDS, _ROUNDS) if device.type == "cuda" else (3, _CPU_ROUNDS)
    if times_the_host:
        least = most = _CPU_ROUNDS
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + (_BRIEF_CPU_SECONDS if is_brief else _CPU_SECONDS)
    while len(rounds) < least or (len(rounds) < most and time.perf_counter() < deadline):
        rounds.append([timer() for timer in timers])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def extra_bytes(call: Call, device: torch.device) -> int | None:
    """The most that one call adds to PyTorch's allocator, which counts only on a GPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call.function(*call.inputs)
    return torch.cuda.max_memory_allocated(device) - before
