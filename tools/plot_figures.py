"""Draws the plots of docs/performance.md from its tables, which alone hold the figures."""

import argparse
import re
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"

Table = dict[str, dict[str, str]]  # cells by their row's label and their column's heading
Speeds = dict[str, dict[str, float]]  # a peer's time over ours, by series and case


def rows_of(page: str, header: str) -> list[list[str]]:
    """The one table whose first line starts so, without its rule."""
    found = [block for block in page.split("\n\n") if block.startswith(header)]
    if len(found) != 1:
        raise SystemExit(f"plot_figures: one table must start with {header!r}, but {len(found)} do")
    headings, _, *rows = found[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in [headings, *rows]]


def table(page: str, header: str) -> Table:
    (_, *headings), *rows = rows_of(page, header)
    return {label: dict(zip(headings, cells, strict=True)) for label, *cells in rows}


def numbers(cell: str) -> list[float]:
    return [float(number) for number in re.findall(r"[\d.]+", cell)]


def dense_fp4(page: str) -> Speeds:
    rows = table(page, "| M | NVFP4 |")
    return {
        name: {m: numbers(row["cuBLAS bf16"])[i] / float(row[name]) for m, row in rows.items()}
        for i, name in enumerate(["NVFP4", "MXFP4"])
    }


def dense_fp8(page: str) -> Speeds:
    rows = table(page, "| Case | blockscale |").items()
    return {"FP8": {case: float(row["DeepGEMM"]) / float(row["blockscale"]) for case, row in rows}}


def expert_layer(page: str) -> Speeds:
    (_, *tokens), *rows = rows_of(page, "| V4-Flash, tokens |")
    ours = [row for row in rows if "activations" in row[0]]
    peers = [row for row in rows if "Humming" in row[0]]
    return {
        name: {t: float(b) / float(a) for t, a, b in zip(tokens, times, peer[1:], strict=True)}
        for (name, *times), peer in zip(ours, peers, strict=True)
    }


def logits(page: str) -> Speeds:
    rows = table(page, "| Batch, next_n, context |").items()
    return {
        name: {c: float(row["DeepGEMM"]) / float(row[name]) for c, row in rows if row["DeepGEMM"]}
        for name in ["FP8, fast", "FP8, exact"]
    }


def stand_in(page: str, column: str) -> Speeds:
    rows = table(page, "| Experts x rows each | Flash")
    times = {case: numbers(row[column]) for case, row in rows.items()}
    return {
        name: {case: us[2] / us[i] for case, us in times.items()}
        for i, name in enumerate(["masked", "contiguous"])
    }


def draw(axes: Axes, title: str, xlabel: str, speeds: Speeds) -> None:
    """Bars start at a tie, on a logarithmic scale, so a loss is as long as the same win."""
    cases = list(next(iter(speeds.values())))
    width = 0.84 / len(speeds)
    for i, (name, series) in enumerate(speeds.items()):
        places = [x + (i - (len(speeds) - 1) / 2) * width for x in range(len(cases))]
        values = [series[case] for case in cases]
        bars = axes.bar(places, [v - 1 for v in values], width, bottom=1, label=name)
        for label, value in zip(
            axes.bar_label(bars, [f"{v:.2f}" for v in values], fontsize=7), values, strict=True
        ):
            label.set_color("firebrick" if value < 1 else "black")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel=xlabel, yscale="log", yticks=[])
    axes.set_xticks(range(len(cases)), [re.sub(r", | x (?=\d{4} x)", "\n", c) for c in cases])
    axes.minorticks_off()
    axes.use_sticky_edges = False
    axes.margins(y=0.25)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(fontsize=7, frameon=False, ncols=2, loc="upper right")


def plot(path: Path, title: str, panels: list[tuple[str, str, Speeds]], *, sharey: bool) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    figure.suptitle(title)
    for axes, panel in zip(figure.subplots(2, 2, sharey=sharey).flat, panels, strict=True):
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
            ("FP4 x bfloat16, 7168 x 7168, over cuBLAS bf16", "tokens", dense_fp4(page)),
            ("V4-Flash's expert layer, over Humming's GEMMs", "tokens", expert_layer(page)),
            ("FP8 x FP8, over DeepGEMM", "", dense_fp8(page)),
            (
                "Indexer logits, over DeepGEMM on another H100",
                "batch, next_n, context",
                logits(page),
            ),
        ],
        sharey=False,
    )
    _, *columns = rows_of(page, "| Experts x rows each | Flash")[0]
    plot(
        out / "stand-in.svg",
        "The stand-in's speed over DeepGEMM's masked form on another H100",
        [(column, "experts x rows each", stand_in(page, column)) for column in columns],
        sharey=True,
    )


if __name__ == "__main__":
    main()
