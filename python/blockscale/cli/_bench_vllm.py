"""`blockscale bench-vllm`."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import torch
import typer

import blockscale as bs
from blockscale.bench.serving import _compare, _models
from blockscale.bench.serving._plan import Plan
from blockscale.cli._run import environment
from blockscale.cli._shared import Json, check_choice, check_writable, plain_errors, report
from blockscale.compat._switches import EXPERTS, UNDER_RUN

_LAYERS = "layers"


def _counts(text: str) -> list[int]:
    if not all(part.strip().isdecimal() and int(part) > 0 for part in text.split(",")):
        raise typer.BadParameter(f"give counts like 1,8,64, not {text!r}", param_hint="--sequences")
    return sorted({int(part) for part in text.split(",")})


def _engine_arguments(text: str) -> dict[str, Any]:
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    raise typer.BadParameter(f"{text!r} is no JSON object", param_hint="--engine")


def _check_machine() -> None:
    if os.environ.get(UNDER_RUN):
        raise ValueError("bench-vllm times vLLM alone too, so it cannot be under `blockscale run`")
    if importlib.util.find_spec("vllm") is None:
        raise ValueError("bench-vllm needs vLLM in this environment: pip install vllm")
    if torch.cuda.device_count() == 0:
        raise ValueError("bench-vllm needs a CUDA GPU, and there is none")


@contextlib.contextmanager
def _logged(side: str) -> Iterator[IO[str]]:
    """The log stays if the side fails."""
    with tempfile.NamedTemporaryFile("w", prefix=f"{side}-", suffix=".log", delete=False) as log:
        print(f"Timing {side}; its log is {log.name}", file=sys.stderr)
        try:
            yield log
        except (subprocess.CalledProcessError, OSError, RuntimeError) as error:
            raise ValueError(f"{side} failed, and {log.name} says why ({error})") from error
    os.unlink(log.name)


def bench_vllm(
    model: Annotated[
        str,
        typer.Argument(
            help=f"A checkpoint; or {', '.join(_models.NAMES)}, which get random weights in the "
            f"temporary folder; or {_LAYERS}, for single layers on each of vLLM's backends."
        ),
    ],
    against: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {', '.join(_compare.RIVALS)}, repeated. By default, vllm."),
    ] = None,
    server: Annotated[
        bool, typer.Option("--server", help="Time `vllm serve` with its defaults, over HTTP.")
    ] = False,
    sequences: Annotated[str, typer.Option(help="The batches that decode.")] = "1,8,64",
    context: Annotated[int, typer.Option(min=1, help="The length of their prompts.")] = 4096,
    prefill: Annotated[int, typer.Option(min=1, help="The length of the timed prompt.")] = 8192,
    engine: Annotated[
        str, typer.Option(help='For all sides, as in {"tensor_parallel_size": 8}.')
    ] = "{}",
    json_path: Json = None,
) -> None:
    """Time a model in vLLM, alone and under `blockscale run`."""
    for rival in against or []:
        check_choice("--against", rival, _compare.RIVALS)
    counts, arguments = _counts(sequences), _engine_arguments(engine)
    check_writable("--json", json_path)
    alone = {name: value for name, value in os.environ.items() if name != EXPERTS}
    with plain_errors(), tempfile.TemporaryDirectory() as folder:
        _check_machine()
        about = {"blockscale": bs.__version__, "vllm": importlib.metadata.version("vllm")}
        if model == _LAYERS:
            with _logged(_LAYERS) as log:
                layers = _compare.run_module("_layers", environment=alone, log=log)
            report(about | {_LAYERS: layers}, json_path, *_compare.layer_tables(layers))
            return
        plan = Plan(model, counts, context, prefill, arguments)
        if model in _models.NAMES:
            plan = Plan(f"{folder}/{model}", counts, context, prefill, arguments)
            _models.write_model(model, Path(plan.model))
            torch.cuda.empty_cache()
        sides = {}
        for side in dict.fromkeys([_compare.OURS, *(against or ["vllm"])]):
            with _logged(side) as log:
                variables = environment() if side == _compare.OURS else alone
                sides[side] = _compare.measure(side, plan, variables, log, server)
        report(
            about | {"model": model, "sides": sides}, json_path, _compare.model_table(sides, plan)
        )
