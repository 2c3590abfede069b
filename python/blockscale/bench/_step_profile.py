"""Where a step's time goes, by kernel. On a CPU, our operators stand for kernels."""

import dataclasses
import re
from collections.abc import Callable, Iterable

import torch
from torch.profiler import ProfilerActivity

_NAMESPACES = re.compile(r"^void |\(anonymous namespace\)::|\b(?:\w+::)+")


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    launches: float
    us: float


@dataclasses.dataclass(frozen=True)
class Profile:
    """All is for one step."""

    launches: float
    kernels: list[Kernel]  # the longest first
    timeline: list[tuple[str, float]]  # the last step's launches and their us, in their order


def short_name(name: str) -> str:
    """Without namespaces and parameters. Template arguments tell tiles apart, so ours stay."""
    if torch_kernel := re.search(r"\bat::(?:\(anonymous namespace\)::|\w+::)*(\w+)", name):
        return f"PyTorch's {torch_kernel[1]}"
    name = _NAMESPACES.sub("", name)
    depth = 0
    for place, character in enumerate(name):
        depth += (character == "<") - (character == ">")
        if character == "(" and depth == 0:
            return name[:place].strip()
    return name


def summarize(spans: Iterable[tuple[float, float, str]], steps: int) -> Profile:
    """From the start, end and name of each launch.

    A kernel starts while the one before it runs, and then waits. So it is charged only the time
    after that one's end, and the charges add up to the time in which the device was busy.
    """
    timeline, busy_until = [], -float("inf")
    charges: dict[str, list[float]] = {}
    for start, end, full_name in sorted(spans):
        name, us = short_name(full_name), max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
        timeline.append((name, us))
        charges.setdefault(name, []).append(us)
    kernels = [Kernel(name, len(us) / steps, sum(us) / steps) for name, us in charges.items()]
    kernels.sort(key=lambda kernel: -kernel.us)
    return Profile(len(timeline) / steps, kernels, timeline[-(len(timeline) // steps) :])


def profile(run: Callable[[], object], steps: int, device: torch.device) -> Profile:
    """`run` takes that many steps, and waits for their end."""
    is_gpu = device.type == "cuda"
    activity = ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profiler:
        run()
    spans = [
        (event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events()
        if (event.device_type.name == "CUDA" if is_gpu else event.name.startswith("blockscale::"))
    ]
    return summarize(spans, steps)
