"""`blockscale inspect`."""

import collections
import dataclasses
import re
from functools import partial
from typing import Annotated

import typer
from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from blockscale.checkpoint._files import Files
from blockscale.checkpoint._survey import Weight, survey
from blockscale.checkpoint._tensors import Tensors
from blockscale.cli._shared import (
    Json,
    Revision,
    check_writable,
    plain_errors,
    printable,
    report,
    track,
)

_MOST_PROBLEMS_SHOWN = 20


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A folder, a safetensors file or a Hub id.")],
    revision: Revision = None,
    json_path: Json = None,
) -> None:
    """Show a checkpoint's formats, sizes, scales and kernels. It fails if anything is wrong."""
    check_writable("--json", json_path)
    with plain_errors():
        found = survey(Tensors(Files(checkpoint, revision)), partial(track, "Reading scales"))
    sizes = ", ".join(f"{name} {decimal(size)}" for name, size in found.bytes_by_format.items())
    count = len(found.problems)
    verdict = f"Problems: {count or 'none'}"
    if count > _MOST_PROBLEMS_SHOWN:
        verdict += f". These are the first {_MOST_PROBLEMS_SHOWN}; --json has all."
    report(
        dataclasses.asdict(found),
        json_path,
        _table(found.weights),
        f"{decimal(found.bytes)} in all: {sizes}",
        verdict,
        *found.problems[:_MOST_PROBLEMS_SHOWN],
    )
    if found.problems:
        raise typer.Exit(1)


def _table(weights: list[Weight]) -> Table:
    """Weights that differ only in the numbers in their names share a row."""
    rows = collections.defaultdict(list)
    for w in weights:
        if len(w.shape) > 1:
            block = f" {w.block[0]}x{w.block[1]}" if w.format == "fp8" and w.block else ""
            name = re.sub(r"(?<=\.)\d+(?=\.)", "*", w.name)
            rows[name, w.format + block, " x ".join(map(str, w.shape)), w.kernel].append(w)
    headings = ("count", "format", "shape", "size", "scales", "kernel on Hopper")
    table = Table(Column("weight", overflow="fold"), *headings, box=box.SIMPLE_HEAD)
    for (name, format, shape, kernel), alike in sorted(rows.items()):
        ends = [end for w in alike for end in w.scale_range or ()]
        scales = f"{min(ends):.2g} to {max(ends):.2g}" if ends else ""
        size = decimal(sum(w.bytes for w in alike))
        table.add_row(printable(name), str(len(alike)), format, shape, size, scales, kernel)
    return table
