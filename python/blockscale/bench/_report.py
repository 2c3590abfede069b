"""Results as tables and plots."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from blockscale.bench import _step_report
from blockscale.bench._case import Result
from blockscale.bench._peers import PEERS
from blockscale.bench._step import StepResult

_RIDGE = 250  # operations a byte, beyond which arithmetic and not memory sets the pace


def _by_operation(results: list[Result]) -> list[tuple[str, list[Result]]]:
    return [
        (name, list(alike)) for name, alike in itertools.groupby(results, lambda r: r.operation)
    ]


def _shape(sizes: tuple[int, ...]) -> str:
    return " x ".join(map(str, sizes))


def _rate(result: Result) -> str:
    if result.tflop_per_s > _RIDGE * result.tb_per_s:
        return (
            f"{result.tflop_per_s:.3g} TFLOP/s"
            if result.tflop_per_s < 100
            else f"{result.tflop_per_s:.0f} TFLOP/s"
        )
    return (
        f"{result.tb_per_s:.2f} TB/s"
        if result.tb_per_s >= 0.1
        else f"{result.tb_per_s * 1e3:.1f} GB/s"
    )


def title(operation: str, variant: str, shape: tuple[int, ...]) -> str:
    return f"{operation}, {variant}, {_shape(shape)}"


def _ratio(over: float | None, under: float | None) -> str:
    return f"{over / under:.2f}x" if over and under else "-"


def _growth(result: Result, alike: list[Result]) -> list[str]:
    """Its memory; then its time and its memory over those of its variant's first size."""
    memory = "-" if result.extra_bytes is None else f"{result.extra_bytes / 1e6:.2f}"
    first = next(each for each in alike if each.variant == result.variant)
    if first is result:
        return [memory, "", ""]
    return [memory, _ratio(result.us, first.us), _ratio(result.extra_bytes, first.extra_bytes)]


def tables(results: list[Result]) -> Iterator[Table]:
    for operation, alike in _by_operation(results):
        peers = list(dict.fromkeys(peer for result in alike for peer in result.peer_us))
        growth = ["extra MB", "growth of time", "growth of memory"] * (operation == "scaling")
        table = Table(
            title=operation,
            box=box.SIMPLE_HEAD,
            title_justify="left",
            pad_edge=False,
            collapse_padding=True,
        )
        table.add_column("variant", no_wrap=True)
        for heading in [
            "shape",
            "us",
            "rate",
            "of floor",
            *(f"speed over {p}" for p in peers),
            *growth,
            "error",
        ]:
            table.add_column(
                heading,
                justify="right",
                no_wrap=not heading.startswith(("speed", "of", "extra", "growth")),
            )
        for result in alike:
            table.add_row(
                result.variant,
                _shape(result.shape),
                f"{result.us:.1f}",
                _rate(result),
                "-" if result.floor_share is None else f"{result.floor_share:.0%}",
                *(_ratio(result.peer_us.get(peer), result.us) for peer in peers),
                *(_growth(result, alike) if growth else []),
                f"{result.error:.1e}" if result.passed else f"[red]WRONG {result.error:.1e}",
            )
        yield table


def summaries(results: list[Result]) -> Iterator[str]:
    """Our speed over the fastest library for each format, in each operation and in all."""
    for weights in dict.fromkeys(peer.weights for peer in PEERS.values()):
        names = [name for name, peer in PEERS.items() if peer.weights == weights]
        contested = [r for r in results if any(name in r.peer_us for name in names)]
        tables = _by_operation(contested)
        for operation, alike in tables + [("all", contested)] * (len(tables) > 1):
            ratios = [min(r.peer_us[n] for n in names if n in r.peer_us) / r.us for r in alike]
            least = alike[ratios.index(min(ratios))]
            yield (
                f"Speed over the fastest {weights} peer, {operation} ({len(alike)} cases): "
                f"geometric mean {statistics.geometric_mean(ratios):.2f}x, "
                f"least {min(ratios):.2f}x ({least.variant}, {_shape(least.shape)})"
            )


def plot(results: list[Result], heading: str, path: Path, steps: Sequence[StepResult] = ()) -> None:
    """A panel for each operation: our speed over the fastest peer's, against the tokens.

    A last one shows where the steps' time goes.
    """
    from matplotlib.figure import Figure

    tables = _by_operation([result for result in results if result.peer_us])
    panels = max(len(tables) + bool(steps), 1)
    figure = Figure(figsize=(11 if steps else 9, 4 * panels), layout="constrained")
    figure.suptitle(heading)
    for index, (operation, alike) in enumerate(tables):
        axes = figure.add_subplot(panels, 1, index + 1)
        for label, members in itertools.groupby(
            alike, lambda r: f"{r.variant}, {_shape(r.shape[1:])}"
        ):
            line = list(members)
            axes.plot(
                [r.shape[0] for r in line],
                [min(r.peer_us.values()) / r.us for r in line],
                ".-",
                label=label,
            )
        axes.axhline(1, color="grey", linestyle=":")
        axes.set_xscale("log", base=2)
        axes.set(
            title=operation, xlabel="tokens", ylabel="speed over the fastest peer", ylim=(0, None)
        )
        axes.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1))
    if steps:
        _step_report.draw(steps, figure.add_subplot(panels, 1, panels))
    figure.savefig(path)
