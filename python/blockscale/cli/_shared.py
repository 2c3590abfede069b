"""What the commands share: checks of options, progress bars, JSON and errors."""

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import rich.progress
import torch
import typer
from rich.console import Console
from typer.core import TyperCommand

import blockscale as bs

STANDARD_OUTPUT = Path("-")
Device = Annotated[
    str | None, typer.Option(help="cpu or cuda:N. By default, a GPU if there is one.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Json = Annotated[
    Path | None,
    typer.Option(
        "--json",
        metavar="[FILE.json]",
        dir_okay=False,
        help="Print JSON in place of the table, or write it to a file.",
    ),
]
_Item = TypeVar("_Item")


class CommandWithJson(TyperCommand):
    """Its --json may stand alone, which typer does not offer."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled = [
            "--json=-"
            if word == "--json" and not (after == "-" or after.endswith(".json"))
            else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, spelled)


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise typer.BadParameter(f"{value!r} is not one of {', '.join(choices)}", param_hint=name)


def check_writable(name: str, path: Path | None) -> None:
    if path not in (None, STANDARD_OUTPUT):
        assert path is not None
        if not (
            path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise typer.BadParameter(printable(f"cannot write to {path}"), param_hint=name)


def choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = name or ("cuda" if gpus else "cpu")
    if name.startswith("cuda") and not gpus:
        raise typer.BadParameter("PyTorch sees no GPU", param_hint="--device")
    check_choice("--device", name, ["cpu", "cuda", *gpus] if gpus else ["cpu"])
    if name != "cpu" and not bs.build_info().has_cuda:
        raise typer.BadParameter(
            "this build has no CUDA kernels; pass --device cpu", param_hint="--device"
        )
    return torch.device("cuda:0" if name == "cuda" else name)


def track(description: str, items: Sequence[_Item]) -> Iterable[_Item]:
    return rich.progress.track(items, description, console=Console(stderr=True), transient=True)


def printable(text: str) -> str:
    """Spells out what a terminal would act on, or hide."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """What is wrong with the input is told in a line, without a traceback."""
    try:
        yield
    except (ValueError, OSError, ImportError, torch.OutOfMemoryError) as error:
        print("Error:", printable(re.sub(r"\s*\n\s*", " ", str(error).strip())), file=sys.stderr)
        raise typer.Exit(1) from None


def report(content: dict[str, Any], json_path: Path | None, *parts: Any) -> None:
    """Shows `parts`, unless `content` is to be printed as JSON. Tables must be `printable`."""
    text = json.dumps(_finite(content), indent=1)
    if json_path == STANDARD_OUTPUT:
        print(text)
        return
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = max(console.width, 100 if console.is_terminal else 160)
    for part in parts:
        is_text = isinstance(part, str)
        console.print(printable(part) if is_text else part, soft_wrap=is_text)
    if json_path is not None:
        json_path.write_text(text + "\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
