"""Selects cases, checks them and times them."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from blockscale.bench import _drop_in, _grouped, _indexer, _linear, _moe, _quantize
from blockscale.bench._case import Case, Result
from blockscale.bench._models import MODELS, Model
from blockscale.bench._timing import host_microseconds, microseconds

OPERATIONS: dict[str, Callable[[Model, bool], list[Case]]] = {
    "linear": _linear.square,
    "linear-layers": _linear.layers,
    "linear-sweep": _linear.sweep,
    "fp8": _linear.fp8_square,
    "fp8-layers": _linear.fp8_layers,
    "fp8-sweep": _linear.fp8_sweep,
    "general": _linear.general,
    "eager": _linear.eager,
    "projection": _grouped.projection,
    "masked": _grouped.masked,
    "grouped": _grouped.grouped,
    "indexed": _grouped.indexed,
    "drop-in": _drop_in.experts,
    "prenorm": _drop_in.prenorm,
    "moe": _moe.whole,
    "moe-shards": _moe.shards,
    "route": _moe.route,
    "logits": _indexer.logits,
    "top-k": _indexer.top_k,
    "quantize": _quantize.quantize,
    "rmsnorm": _quantize.rmsnorm,
    "dequantize": _quantize.dequantize,
    "swizzle": _quantize.swizzle,
}
ONLY_BY_NAME = [
    "linear-sweep",
    "fp8-layers",
    "fp8-sweep",
    "general",
    "eager",
    "grouped",
    "indexed",
    "drop-in",
    "prenorm",
    "moe-shards",
]
DEFAULT_OPERATIONS = [name for name in OPERATIONS if name not in ONLY_BY_NAME]

# A kernel that only reads takes this many microseconds, plus its bytes at this many TB/s.
_FLOORS = {"NVIDIA H100 80GB HBM3": (1.9, 3.17)}

# Large products lower the clock, which would slow the small ones that follow them.
_REST_SECONDS = 0.5


def select(operations: Iterable[str], model: str, device: torch.device) -> list[Case]:
    return [
        case
        for name in operations
        for case in OPERATIONS[name](MODELS[model], device.type == "cuda")
    ]


def _floor_us(moved_bytes: int, device: torch.device) -> float | None:
    floor = _FLOORS.get(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return None if floor is None else floor[0] + moved_bytes / floor[1] / 1e6


def _measure(case: Case, device: torch.device) -> Result:
    work = case.prepare(device)
    error = work.error(work.ours.function(*work.ours.inputs))
    timer = host_microseconds if work.times_the_host else microseconds
    us, *peer_us = timer([work.ours, *work.peers.values()], device)
    floor = None if work.times_the_host else _floor_us(work.moved_bytes, device)
    return Result(
        case.operation,
        case.variant,
        case.shape,
        error,
        passed=error <= work.tolerance,
        us=us,
        tb_per_s=work.moved_bytes / us / 1e6,
        tflop_per_s=work.flops / us / 1e6,
        floor_share=None if floor is None else floor / us,
        peer_us=dict(zip(work.peers, peer_us, strict=True)),
    )


def run(cases: Iterable[Case], device: torch.device) -> Iterator[Result]:
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        tokens = math.inf
        for case in cases:
            if device.type == "cuda" and case.shape[0] < tokens:
                time.sleep(_REST_SECONDS)
            tokens = case.shape[0]
            yield _measure(case, device)
            # Each graph leaves a pool of its own behind.
            if device.type == "cuda" and torch.cuda.memory_reserved() > 8 << 30:
                torch.cuda.empty_cache()
                time.sleep(_REST_SECONDS / 5)  # or the next case is up to 15% slower
