"""Selects cases, checks them and times them."""

import contextlib
import dataclasses
import math
import time
import traceback
from collections.abc import Callable, Collection, Generator, Iterable

import torch

from blockscale.bench import (
    _append,
    _attention,
    _cache,
    _costs,
    _drop_in,
    _floats,
    _grouped,
    _hyper,
    _indexer,
    _linear,
    _moe,
    _moe_shared,
    _quantize,
)
from blockscale.bench._case import Case, Result, Rival, Workload
from blockscale.bench._models import MODELS, Model
from blockscale.bench._timing import Timer, extra_bytes, make_timer, microseconds

OPERATIONS: dict[str, Callable[[Model, bool], list[Case]]] = {
    "linear": _linear.square,
    "linear-layers": _linear.layers,
    "linear-sweep": _linear.sweep,
    "fp8": _linear.fp8_square,
    "fp8-layers": _linear.fp8_layers,
    "fp8-sweep": _linear.fp8_sweep,
    "thin": _floats.thin,
    "bf16": _floats.plain,
    "hyper": _hyper.post_pre,
    "chain": _floats.chain,
    "fp8-blocks": _linear.fp8_blocks,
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
    "moe-shared": _moe_shared.whole,
    "moe-activations": _moe.activations,
    "route": _moe.route,
    "logits": _indexer.logits,
    "top-k": _indexer.top_k,
    "slots": _indexer.slots,
    "append": _append.append,
    "attention": _attention.sparse,
    "attention-sweep": _attention.sweep,
    "quantize": _quantize.quantize,
    "rmsnorm": _quantize.rmsnorm,
    "dequantize": _quantize.dequantize,
    "swizzle": _quantize.swizzle,
    "invariant": _costs.invariant,
    "scaling": _costs.scaling,
}
ONLY_BY_NAME = [
    "linear-sweep",
    "fp8-layers",
    "fp8-sweep",
    "bf16",
    "chain",
    "fp8-blocks",
    "general",
    "eager",
    "grouped",
    "indexed",
    "drop-in",
    "prenorm",
    "moe-shards",
    "moe-shared",
    "moe-activations",
    "attention-sweep",
    "invariant",
    "scaling",
]
DEFAULT_OPERATIONS = [name for name in OPERATIONS if name not in ONLY_BY_NAME]

# A kernel that only reads takes this many microseconds, plus its bytes at this many TB/s.
_FLOORS = {"NVIDIA H100 80GB HBM3": (1.9, 3.17)}

# Large products lower the clock, which would slow the small ones that follow them.
_REST_SECONDS = 0.5


def select(
    operations: Iterable[str],
    model: str,
    device: torch.device,
    tokens: Collection[int] = (),
    variant: str = "",
) -> list[Case]:
    return [
        case
        for name in operations
        for case in OPERATIONS[name](MODELS[model], device.type == "cuda")
        if variant in case.variant and (not tokens or case.shape[0] in tokens)
    ]


def against(cases: Iterable[Case], peers: Collection[str]) -> list[Case]:
    """The cases with those peers' rivals alone."""
    return [
        dataclasses.replace(case, rivals=tuple(r for r in case.rivals if r.peer in peers))
        for case in cases
    ]


def floor_us(moved_bytes: int, device: torch.device) -> float | None:
    floor = _FLOORS.get(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return None if floor is None else floor[0] + moved_bytes / floor[1] / 1e6


@dataclasses.dataclass
class _Entries:
    """What came of a case's rivals. Only those that are right get a timer."""

    timers: dict[Rival, Timer] = dataclasses.field(default_factory=dict)
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, rival: Rival, work: Workload, device: torch.device) -> None:
        try:
            call = rival.adapt(*work.operands)
            result = call.function(*call.inputs)
            error = work.error(result if call.finish is None else call.finish(result))
            self.errors[rival.label] = error
            if error <= rival.tolerance:
                if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 8 << 30:
                    torch.cuda.empty_cache()  # which a capture cannot do when it runs short
                self.timers[rival] = make_timer(call, device, work.times_the_host)
            else:
                reason = f"its error is {error:.1e}, and {rival.tolerance:.1e} is allowed"
                self.failures[rival.label] = reason
        except Exception as failure:
            self.failures[rival.label] = traceback.format_exc()
            failure.add_note(f"in {rival.label}")
            if device.type == "cuda":
                torch.cuda.synchronize()  # raises if the fault has left the GPU unusable


def _measure(case: Case, device: torch.device, is_brief: bool) -> Result:
    work = case.prepare(device)
    error = work.error(work.ours.function(*work.ours.inputs))
    extra = extra_bytes(work.ours, device) if work.measures_memory else None
    calls = [work.ours, *work.peers.values()]
    timers = [make_timer(call, device, work.times_the_host) for call in calls]
    entries = _Entries()
    for rival in case.rivals:
        entries.add(rival, work, device)
    timers += entries.timers.values()
    us, *others = microseconds(timers, device, work.times_the_host, is_brief)
    peer_us = dict(zip(work.peers, others, strict=False))
    rival_us = dict(zip(entries.timers, others[len(work.peers) :], strict=True))
    for rival, taken in rival_us.items():
        peer_us[rival.peer] = min(taken, peer_us.get(rival.peer, math.inf))
    floor = None if work.times_the_host else floor_us(work.moved_bytes, device)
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
        peer_us=peer_us,
        rival_us={rival.label: taken for rival, taken in rival_us.items()},
        rival_errors=entries.errors,
        rival_failures=entries.failures,
        extra_bytes=extra,
    )


def run(
    cases: Iterable[Case], device: torch.device, is_brief: bool = False
) -> Generator[Result, None, None]:
    """A brief run takes fewer rounds on a CPU."""
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        stack.callback(_cache.forget)
        tokens, layer = math.inf, None
        for case in cases:
            if layer != (layer := (case.operation, case.variant, case.shape[1:])):
                _cache.forget()
            if device.type == "cuda" and case.shape[0] < tokens:
                time.sleep(_REST_SECONDS)
            tokens = case.shape[0]
            yield _measure(case, device, is_brief)
            # Each graph leaves a pool of its own behind.
            if device.type == "cuda" and torch.cuda.memory_reserved() > 8 << 30:
                torch.cuda.empty_cache()
                time.sleep(_REST_SECONDS / 5)  # or the next case is up to 15% slower
