"""Draws the plots of docs/performance.md from its tables, which alone hold the figures."""

import argparse
import re
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"

Speeds = dict[str, dict[str, float]]  # a peer's time over ours, by series and case


def rows_of(page: str, header: str) -> list[list[str]]:
    """The one table whose first line starts so, without its rule."""
    found = [block for block in page.split("\n\n") if block.startswith(header)]
    if len(found) != 1:
        raise SystemExit(f"plot_figures: one table must start with {header!r}, but {len(found)} do")
    headings, _, *rows = found[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in [headings, *rows]]


def speeds(page: str, header: str) -> Speeds:
    """A series for each column that has a peer's time in brackets after ours."""
    (_, *headings), *rows = rows_of(page, header)
    found: Speeds = {}
    for case, *cells in rows:
        for heading, cell in zip(headings, cells, strict=True):
            if times := re.fullmatch(r"([\d.]+) \(([\d.]+)\)", cell):
                series = found.setdefault(heading.replace("`", ""), {})
                series[case] = float(times[2]) / float(times[1])
    return found


def draw(axes: Axes, title: str, xlabel: str, speeds: Speeds) -> None:
    """Bars start at a tie, on a logarithmic scale, so a loss is as long as the same win."""
    cases = list(next(iter(speeds.values())))
    width = 0.84 / len(speeds)
    for i, (name, series) in enumerate(speeds.items()):
        places = [x + (i - (len(speeds) - 1) / 2) * width for x in range(len(cases))]
        values = [series[case] for case in cases]
        bars = axes.bar(places, [v - 1 for v in values], width, bottom=1, label=name)
        for label, value in zip(
            axes.bar_label(bars, [f"{v:.2f}" for v in values], fontsize=6, rotation=90, padding=1),
            values,
            strict=True,
        ):
            label.set_color("firebrick" if value < 1 else "black")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel=xlabel, yscale="log", yticks=[])
    axes.set_xticks(
        range(len(cases)), [re.sub(r", | x (?=\d{4})", "\n", c) for c in cases], fontsize=7
    )
    axes.minorticks_off()
    axes.use_sticky_edges = False
    axes.margins(y=0.35)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(
        fontsize=7, frameon=False, ncols=4, loc="upper right", columnspacing=1, handlelength=1
    )


def plot(path: Path, title: str, panels: list[tuple[str, str, Speeds]], *, sharey: bool) -> None:
    rows = len(panels) // 2
    figure = Figure(figsize=(10, 3 * rows), layout="constrained")
    figure.suptitle(title)
    for axes, panel in zip(figure.subplots(rows, 2, sharey=sharey).flat, panels, strict=True):
        draw(axes, *panel)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS / "plots", help="the folder to write to")
    out = parser.parse_args().out
    out.mkdir(exist_ok=True)
    page = (DOCS / "performance.md").read_text()
    matplotlib.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "0"})
    plot(
        out / "headline.svg",
        "blockscale's speed over its peers' on an H100. Each panel has its own scale.",
        [
            ("FP4 x bfloat16, 7168 x 7168, over Humming", "tokens", speeds(page, "| M, by 7168")),
            ("The expert layer, over Humming", "tokens", speeds(page, "| Tokens | Flash")),
            (
                "FP8 inputs, 7168 x 7168, over DeepGEMM or (MXFP4) Humming",
                "tokens",
                speeds(page, "| M | FP8 weights"),
            ),
            (
                "Indexer logits, over DeepGEMM's inexact ones",
                "batch, next_n, context",
                speeds(page, "| Batch, next_n"),
            ),
            ("V4-Flash's FP8 layers, over DeepGEMM", "N, K", speeds(page, "| V4-Flash, N x K")),
            ("V4-Pro's FP8 layers, over DeepGEMM", "N, K", speeds(page, "| V4-Pro, N x K")),
        ],
        sharey=False,
    )
    plot(
        out / "stand-in.svg",
        "The stand-in's speed over DeepGEMM's on an H100",
        [
            (form, "experts x rows each", speeds(page, f"| {form} |"))
            for form in ("Masked", "Contiguous")
        ],
        sharey=True,
    )


if __name__ == "__main__":
    main()
