"""`blockscale bench`."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
import time
import traceback
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import track

import blockscale as bs
from blockscale.bench import _peers, _report, _runner, _step, _step_report, _warm
from blockscale.bench._case import Case, Result
from blockscale.bench._models import MODELS
from blockscale.cli._info import describe_device
from blockscale.cli._shared import Device, check_choice, check_writable, choose_device

_STEP = "step"  # a whole model's, which has no peer and comes last
_OPERATIONS = [*_runner.OPERATIONS, _STEP]


def _token_counts(text: str | None) -> list[int]:
    parts = [] if text is None else text.split(",")
    if not all(part.strip().isdecimal() for part in parts):
        raise typer.BadParameter(f"give counts like 1,16,4096, not {text!r}", param_hint="--tokens")
    return [int(part) for part in parts]


def _say(console: Console, text: str) -> None:
    console.print(text, markup=False, soft_wrap=True)


def _enlist(
    names: list[str], cases: list[Case], device: torch.device, console: Console
) -> tuple[list[Case], dict[str, Any]]:
    """Imports the peers and compiles their kernels. Returns their cases, and facts for the JSON."""
    start = time.perf_counter()
    versions, failures = _peers.load(names)
    cases = _runner.against(cases, versions)
    jobs = {
        f"{rival.label} in {_report.title(case.operation, case.variant, case.shape)}": rival
        for case in cases
        for rival in case.rivals
    }
    failures |= {f"compiling {job}": why for job, why in _warm.warm(jobs, device).items()}
    if versions:
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        _say(console, f"Peers: {listed}. Compiling took {time.perf_counter() - start:.0f} s.")
    for name, reason in failures.items():
        _say(console, f"{name} failed: {reason}")
    return cases, {"peers": versions, "peer_failures": failures}


def _choose_peers(
    is_asked: bool, cases: list[Case], device: torch.device, console: Console
) -> list[str]:
    wanted = {rival.peer for case in cases for rival in case.rivals}
    names = [name for name in _peers.installed() if name in wanted and _peers.can_run_on(device)]
    if names and not is_asked:
        _say(console, f"Add --peers to time {', '.join(names)} too. Some must compile first.")
    elif is_asked and not names:
        _say(
            console,
            "No peer of these cases can run here. They need a Hopper GPU, and "
            "`pip install humming-kernels sgl-deep-gemm`; FlashMLA needs vLLM.",
        )
    return names if is_asked else []


@dataclasses.dataclass
class _Record:
    """It is saved after each figure, so that a run which is killed leaves what it has."""

    path: Path | None
    about: dict[str, Any]
    results: list[Result] = dataclasses.field(default_factory=list)
    steps: dict[_step.StepCase, _step.StepResult] = dataclasses.field(default_factory=dict)

    def save(self) -> None:
        if self.path is not None:
            content = self.about | {"results": [dataclasses.asdict(r) for r in self.results]}
            if self.steps:
                content["steps"] = [dataclasses.asdict(step) for step in self.steps.values()]
            self.path.write_text(json.dumps(content, indent=1) + "\n")


def _show(results: list[Result], console: Console) -> None:
    for result in results:
        title = _report.title(result.operation, result.variant, result.shape)
        for label, reason in result.rival_failures.items():
            _say(console, f"{label} is left out of {title}: {reason}")
    for table in _report.tables(results):
        console.print(table)


def _run_operations(
    cases: list[Case], device: torch.device, console: Console, record: _Record, is_brief: bool
) -> None:
    """Each operation's table is printed as it ends, or as far as it has come."""
    with contextlib.closing(_runner.run(cases, device, is_brief)) as results:
        for operation, alike in itertools.groupby(cases, lambda case: case.operation):
            first, count = len(record.results), len(list(alike))
            try:
                for result in track(
                    itertools.islice(results, count),
                    f"Checking and timing {operation}",
                    total=count,
                    auto_refresh=False,
                    console=Console(stderr=True),
                    transient=True,
                ):
                    record.results.append(result)
                    record.save()
            finally:
                _show(record.results[first:], console)
    for line in _report.summaries(record.results):
        _say(console, line)


def _run_steps(
    cases: list[_step.StepCase], device: torch.device, console: Console, record: _Record
) -> None:
    for model in dict.fromkeys(case.model for case in cases):
        if reason := _step.misfit(model, device):
            record.about.setdefault("steps_left_out", {})[model] = reason
            _say(console, f"The steps of {model} are left out: {reason}")
            continue
        for step in _step.run([case for case in cases if case.model == model], device):
            record.steps[step.case] = step
            record.save()
            if step.profile is None:
                _say(console, _step_report.line(step))
            else:
                console.print(_step_report.kernel_table(step))
    if record.steps:
        console.print(_step_report.table(list(record.steps.values())))


def _run(
    cases: list[Case],
    steps: list[_step.StepCase],
    device: torch.device,
    console: Console,
    record: _Record,
    is_brief: bool,
) -> None:
    record.about["complete"] = False
    try:
        if cases:
            _run_operations(cases, device, console, record, is_brief)
        _run_steps(steps, device, console, record)
        record.about["complete"] = True
    except BaseException:
        record.about["stopped_by"] = traceback.format_exc()
        raise
    finally:
        record.save()


def bench(
    operations: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OPERATION]...",
            help=f"Any of {', '.join(_OPERATIONS)}. "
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
    peers: Annotated[
        bool,
        typer.Option("--peers", help=f"Also time any of {', '.join(_peers.PEERS)} that is there."),
    ] = False,
    tokens: Annotated[
        str | None, typer.Option(help="Only shapes that start with one of these, as in 1,16,4096.")
    ] = None,
    variant: Annotated[str, typer.Option(help="Only variants that contain this text.")] = "",
) -> None:
    """Check operations against the reference, and time them beside their peers."""
    for name in operations or []:
        check_choice("OPERATION", name, _OPERATIONS)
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
    names = dict.fromkeys(operations or [*_runner.DEFAULT_OPERATIONS, _STEP])
    filters = _token_counts(tokens), variant
    cases = _runner.select([name for name in names if name != _STEP], model, target, *filters)
    steps = _step.select(target, *filters) if _STEP in names else []
    if not cases and not steps:
        has_no_such_step = _STEP in names and not _step.select(target, variant=variant)
        why = "; steps are whole, rank or tiny, and the first two need a Hopper GPU"
        raise typer.BadParameter(
            "no case matches" + why * has_no_such_step, param_hint="--tokens or --variant"
        )

    description = describe_device(target)
    console = Console(highlight=False)
    console.width = max(console.width, 130 if peers or "scaling" in names else 100)
    console.print(
        description + (". These sizes are smaller than a GPU's." if target.type == "cpu" else "")
    )
    cases, facts = _enlist(_choose_peers(peers, cases, target, console), cases, target, console)
    about = {
        "blockscale": bs.__version__,
        "torch": torch.__version__,
        "device": description,
        "model": model,
        **facts,
    }
    record = _Record(json_path, about)
    _run(cases, steps, target, console, record, is_brief=not operations)
    timed_steps = list(record.steps.values())
    if plot is not None:
        _report.plot(record.results, description, plot, timed_steps)
    if wrong := sum(not result.passed for result in record.results):
        console.print(f"[red]{wrong} of {len(record.results)} results differ from the reference")
    if broken := sum(not step.is_finite for step in timed_steps):
        console.print(f"[red]{broken} of {len(timed_steps)} steps gave logits that are not finite")
    if wrong or broken or not (record.results or timed_steps):
        raise typer.Exit(1)
