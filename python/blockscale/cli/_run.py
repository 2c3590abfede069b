"""`blockscale run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from blockscale import compat

_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # as shells exit


def run(
    command: Annotated[list[str], typer.Argument(help="A program and its arguments.")],
) -> None:
    """Run a command, and the processes that it starts, with blockscale as their deep_gemm."""
    shadow = Path(compat.__file__).with_name("_shadow")
    path = os.pathsep.join(filter(None, [str(shadow), os.environ.get("PYTHONPATH")]))
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except OSError as error:
        typer.echo(f"blockscale run: cannot run {command[0]}: {error.strerror}", err=True)
        raise typer.Exit(
            _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        ) from None
