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

_ROUNDS = 9
_ROTATED_BYTES = 400 << 20
_MAX_COPIES = 256
_CPU_ROUNDS = 101
_CPU_SECONDS = 2.0  # slow calls get fewer rounds
_BURST = 100


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in _pytree.tree_leaves(tree))


def copy_count(read_bytes: float) -> int:
    """Enough calls that none's inputs are in a cache when its turn comes again."""
    return min(max(math.ceil(_ROTATED_BYTES / read_bytes), 2), _MAX_COPIES)


def _copies(call: Call) -> list[tuple[Any, ...]]:
    if call.turns is not None:
        return call.turns
    count = copy_count(nbytes(call.inputs))
    return [call.inputs, *(_pytree.tree_map(torch.clone, call.inputs) for _ in range(count - 1))]


def _medians(rounds: list[list[float]]) -> list[float]:
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _graph_timer(call: Call) -> Callable[[], float]:
    copies = _copies(call)
    graph = torch.cuda.CUDAGraph()
    call.function(*call.inputs)
    graph.capture_begin()
    for inputs in copies:
        call.function(*inputs)
    graph.capture_end()
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def replay() -> float:
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / len(copies)

    replay()
    return replay


def _time_on_gpu(calls: list[Call]) -> list[float]:
    """The calls take turns, so that a sinking clock slows all alike."""
    timers = [_graph_timer(call) for call in calls]
    return _medians([[timer() for timer in timers] for _ in range(_ROUNDS)])


def _clock_timer(call: Call) -> Callable[[], float]:
    copies = itertools.cycle(_copies(call))

    def run() -> float:
        inputs = next(copies)
        start = time.perf_counter()
        call.function(*inputs)
        return (time.perf_counter() - start) * 1e6

    run()
    return run


def _time_on_cpu(calls: list[Call]) -> list[float]:
    """The calls take turns here too, since a machine's other load comes and goes."""
    timers = [_clock_timer(call) for call in calls]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _CPU_SECONDS
    while len(rounds) < 3 or (len(rounds) < _CPU_ROUNDS and time.perf_counter() < deadline):
        rounds.append([timer() for timer in timers])
    return _medians(rounds)


def microseconds(calls: list[Call], device: torch.device) -> list[float]:
    """On a GPU, the current stream must not be the default one, which cannot be captured."""
    return _time_on_gpu(calls) if device.type == "cuda" else _time_on_cpu(calls)


def host_microseconds(calls: list[Call], device: torch.device) -> list[float]:
    """What an eager call takes to return. A burst is too short to fill a GPU's queue."""

    def burst(call: Call) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(_BURST):
            call.function(*call.inputs)
        return (time.perf_counter() - start) * 1e6 / _BURST

    return _medians([[burst(call) for call in calls] for _ in range(_CPU_ROUNDS)])
