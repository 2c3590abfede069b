"""`blockscale bench`."""

import dataclasses
import importlib.util
import json
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

import blockscale as bs
from blockscale.bench import _report, _runner
from blockscale.bench._models import MODELS
from blockscale.cli._info import describe_device
from blockscale.cli._shared import Device, check_choice, check_writable, choose_device


def bench(
    operations: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OPERATION]...",
            help=f"Any of {', '.join(_runner.OPERATIONS)}. "
            f"By default, all but {', '.join(_runner.ONLY_BY_NAME)}.",
        ),
    ] = None,
    model: Annotated[str, typer.Option(help=f"Whose shapes: {' or '.join(MODELS)}.")] = "v4-pro",
    device: Device = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results here.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw them here: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Check operations against the reference, and time them beside their peers."""
    for name in operations or []:
        check_choice("OPERATION", name, _runner.OPERATIONS)
    check_choice("--model", model, MODELS)
    check_writable("--json", json_path)
    check_writable("--plot", plot)
    if plot is not None:
        check_choice("--plot", plot.suffix, (".png", ".svg", ".pdf"))
        if importlib.util.find_spec("matplotlib") is None:
            raise typer.BadParameter(
                "it needs matplotlib: pip install matplotlib", param_hint="--plot"
            )
    target = choose_device(device)

    description = describe_device(target)
    console = Console(highlight=False)
    console.width = max(console.width, 100)
    console.print(
        description + (". These sizes are smaller than a GPU's." if target.type == "cpu" else "")
    )
    cases = _runner.select(dict.fromkeys(operations or _runner.DEFAULT_OPERATIONS), model, target)
    progress = track(
        cases,
        "Checking and timing",
        auto_refresh=False,
        console=Console(stderr=True),
        transient=True,
    )
    results = list(_runner.run(progress, target))
    for table in _report.tables(results):
        console.print(table)
    if json_path is not None:
        about = {
            "blockscale": bs.__version__,
            "torch": torch.__version__,
            "device": description,
            "model": model,
        }
        rows = [dataclasses.asdict(result) for result in results]
        json_path.write_text(json.dumps({**about, "results": rows}, indent=1) + "\n")
    if plot is not None:
        _report.plot(results, description, plot)
    if wrong := sum(not result.passed for result in results):
        console.print(f"[red]{wrong} of {len(results)} results differ from the reference")
        raise typer.Exit(1)
