"""Results as tables and plots."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.table import Table

from blockscale.bench._case import Result

_RIDGE = 250  # operations a byte, beyond which arithmetic and not memory sets the pace


def _by_operation(results: list[Result]) -> list[tuple[str, list[Result]]]:
    return [
        (name, list(group)) for name, group in itertools.groupby(results, lambda r: r.operation)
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


def tables(results: list[Result]) -> Iterator[Table]:
    for operation, group in _by_operation(results):
        peers = list(group[0].peer_us)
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
            "error",
        ]:
            table.add_column(
                heading, justify="right", no_wrap=not heading.startswith(("speed", "of"))
            )
        for result in group:
            table.add_row(
                result.variant,
                _shape(result.shape),
                f"{result.us:.1f}",
                _rate(result),
                "-" if result.floor_share is None else f"{result.floor_share:.0%}",
                *(f"{result.peer_us[peer] / result.us:.2f}x" for peer in peers),
                f"{result.error:.1e}" if result.passed else f"[red]WRONG {result.error:.1e}",
            )
        yield table


def plot(results: list[Result], title: str, path: Path) -> None:
    """A panel for each operation: our speed over the fastest peer's, against the tokens."""
    from matplotlib.figure import Figure

    groups = _by_operation(results)
    figure = Figure(figsize=(9, 4 * len(groups)), layout="constrained")
    figure.suptitle(title)
    for index, (operation, group) in enumerate(groups):
        axes = figure.add_subplot(len(groups), 1, index + 1)
        for label, members in itertools.groupby(
            group, lambda r: f"{r.variant}, {_shape(r.shape[1:])}"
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
    figure.savefig(path)
