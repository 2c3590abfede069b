"""Runs each side of a comparison in a process of its own, and lays their figures side by side."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import IO

from rich.table import Table

from blockscale.bench.serving._plan import Figures, Plan
from blockscale.bench.serving._server import serve

OURS = "blockscale"
RIVALS = {
    "vllm": {},
    "marlin-dense": {"linear_backend": "marlin"},
    "marlin-experts": {"moe_backend": "marlin"},
}


def run_module(name: str, *arguments: str, environment: Mapping[str, str], log: IO[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        command = [sys.executable, "-m", f"{__package__}.{name}", *arguments, str(path)]
        subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)
        figures: Figures = json.loads(path.read_text())
    return figures


def measure(
    side: str, plan: Plan, environment: Mapping[str, str], log: IO[str], over_http: bool
) -> Figures:
    plan = dataclasses.replace(plan, arguments=plan.arguments | RIVALS.get(side, {}))
    if over_http:
        with serve(plan, environment, log) as client:
            return client.measure()
    text = json.dumps(dataclasses.asdict(plan))
    return run_module("_engine", text, environment=environment, log=log)


def model_table(sides: dict[str, Figures], plan: Plan) -> Table:
    rivals = [side for side in sides if side != OURS]
    table = Table("ms", OURS, *rivals, title=f"Contexts of {plan.context}; our speed in brackets")

    def add(title: str, times: dict[str, float | None]) -> None:
        ours = times[OURS]
        if ours:
            theirs = (times[side] for side in rivals)
            cells = ("" if time is None else f"{time:.2f} ({time / ours:.2f})" for time in theirs)
            table.add_row(title, f"{ours:.2f}", *cells)

    for count in map(str, plan.sequences):
        for part, title in (("step", f"Decode, batch of {count}"), ("graph", "  its graph")):
            add(title, {side: each["decode"][count][part] for side, each in sides.items()})
    add(f"Prefill of {plan.prefill}", {side: each["prefill"] for side, each in sides.items()})
    distances = (
        fmean(
            abs(a - b)
            for a, b in zip(sides[OURS]["logprobs"], sides[side]["logprobs"], strict=True)
        )
        for side in rivals
    )
    table.add_row("Log-probabilities differ by", "", *(f"{each:.3f}" for each in distances))
    return table


def layer_tables(layers: Figures) -> list[Table]:
    tables = []
    for title, backends in layers.items():
        table = Table("us, by tokens", *backends[OURS], title=title)
        for backend, times in backends.items():
            table.add_row(backend, *(f"{time:.1f}" for time in times.values()))
        tables.append(table)
    return tables
