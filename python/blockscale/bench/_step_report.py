"""Whole steps as lines, tables and a plot."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from blockscale.bench._step import StepResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LISTED_KERNELS = 16
_DRAWN_KERNELS = 9


def _share(step: StepResult) -> str:
    return "-" if step.floor_share is None else f"{step.floor_share:.0%}"


def _table(title: str, first: str, *headings: str) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def line(step: StepResult) -> str:
    floor = "" if step.floor_share is None else f", {_share(step)} of the floor"
    return f"{step.case.title}: {step.ms:.2f} ms, {step.tokens_per_s:.0f} tokens/s{floor}"


def table(steps: Sequence[StepResult]) -> Table:
    result = _table("step", "case", "ms", "tokens/s", "of floor", "launches")
    for step in steps:
        result.add_row(
            step.case.title,
            f"{step.ms:.2f}" if step.is_finite else f"[red]NOT FINITE {step.ms:.2f}",
            f"{step.tokens_per_s:.0f}",
            _share(step),
            f"{step.profile.launches:.0f}" if step.profile and step.profile.launches else "-",
        )
    return result


def kernel_table(step: StepResult) -> Table:
    assert step.profile is not None
    kernels = step.profile.kernels
    total = sum(kernel.us for kernel in kernels)
    title = f"{step.case.title}: {step.profile.launches:.0f} launches in {total / 1e3:.2f} ms"
    if not kernels:
        title = f"{step.case.title}: the profiler saw no launch"
    result = _table(title, "kernel", "launches", "us each", "ms", "share")
    result.min_width = len(title)
    rows = [(kernel.name, kernel.launches, kernel.us) for kernel in kernels[:_LISTED_KERNELS]]
    if rest := kernels[_LISTED_KERNELS:]:
        rows.append((f"{len(rest)} others", sum(k.launches for k in rest), sum(k.us for k in rest)))
    for name, launches, us in rows:
        figures = f"{launches:g}", f"{us / launches:.1f}", f"{us / 1e3:.3f}", f"{us / total:.0%}"
        result.add_row(Text(name), *figures)
    return result


def _shares(step: StepResult) -> dict[str, float]:
    """In percent, with all tiles of a kernel together."""
    kernels = [] if step.profile is None else step.profile.kernels
    total = sum(kernel.us for kernel in kernels)
    shares: dict[str, float] = collections.defaultdict(float)
    for kernel in kernels:
        shares[kernel.name.partition("<")[0]] += 100 * kernel.us / total
    return shares


def draw(steps: Sequence[StepResult], axes: "Axes") -> None:
    """A bar for each step, divided among the kernels that take longest."""
    shares = [_shares(step) for step in steps]
    names = sorted(
        {name for each in shares for name in each},
        key=lambda name: -sum(each.get(name, 0) for each in shares),
    )
    parts = {name: [name] for name in names[:_DRAWN_KERNELS]}
    if rest := names[_DRAWN_KERNELS:]:
        parts["others"] = rest
    labels = [f"{step.case.title}: {step.ms:.2f} ms" for step in steps]
    starts = [0.0] * len(steps)
    for label, members in parts.items():
        widths = [sum(each.get(name, 0) for name in members) for each in shares]
        axes.barh(labels, widths, left=starts, label=label)
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.invert_yaxis()
    axes.set(title="step", xlabel="share of the kernels' time, %", xlim=(0, 100))
    if parts:
        axes.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1))
