"""`blockscale run`."""

import os
from pathlib import Path
from typing import Annotated

import torch
import typer

import blockscale as bs
from blockscale import compat
from blockscale.compat._switches import UNDER_RUN

_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # as shells exit
_BLACKWELL = 10


def _has_blackwell() -> bool:
    """There DeepGEMM has kernels, and layouts of scales, that the stand-in lacks."""
    gpus = range(torch.cuda.device_count())
    return any(torch.cuda.get_device_capability(gpu)[0] >= _BLACKWELL for gpu in gpus)


def environment() -> dict[str, str]:
    """The variables that turn blockscale on in a process, and in those that it starts."""
    variables = os.environ | {UNDER_RUN: "1"}
    if "VLLM_PLUGINS" in variables:  # then vLLM loads only those that it lists
        variables["VLLM_PLUGINS"] = ",".join(
            filter(None, [variables["VLLM_PLUGINS"], "blockscale"])
        )
    if not _has_blackwell():
        path = [str(Path(compat.__file__).with_name("_shadow")), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    return variables


def run(
    command: Annotated[list[str], typer.Argument(help="A program and its arguments.")],
) -> None:
    """Run a command such as `vllm serve`, and all that it starts, on blockscale's kernels."""
    if torch.cuda.device_count() and not bs.build_info().has_cuda:
        typer.echo(
            "blockscale run: warning: this build has no CUDA kernels, so any call on the GPU will "
            "fail. Install it again with nvcc 12.8 or later on the PATH.",
            err=True,
        )
    try:
        os.execvpe(command[0], command, environment())
    except OSError as error:
        typer.echo(f"blockscale run: cannot run {command[0]}: {error.strerror}", err=True)
        raise typer.Exit(
            _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        ) from None
