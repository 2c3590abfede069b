"""`blockscale quantize`."""

import collections
import contextlib
import dataclasses
import re
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from blockscale.checkpoint._compressed import FORMATS
from blockscale.cli._shared import (
    Device,
    Json,
    Revision,
    check_choice,
    check_writable,
    choose_device,
    plain_errors,
    report,
    track,
)
from blockscale.cli._texts import Calibration, CalibrationTokens, read_calibration
from blockscale.hf import _require_transformers
from blockscale.hf._limits import CALIBRATION_TOKENS


def quantize(
    model: Annotated[str, typer.Argument(help="A folder, a safetensors file or a Hub id.")],
    out: Annotated[Path, typer.Argument(help="The folder to write to.")],
    format: Annotated[str, typer.Option(help=f"One of {', '.join(FORMATS)}.")],
    expert_format: Annotated[str | None, typer.Option(help="Another one, for experts.")] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Leave layers in floats, such as 'layers.0' or '*_proj'; it may be repeated.",
        ),
    ] = None,
    experts_only: Annotated[
        bool, typer.Option("--experts-only", help="Leave all but the experts as they are.")
    ] = False,
    all_experts: Annotated[
        bool,
        typer.Option(
            "--all-experts",
            help="With fp8, give experts without a gate NVFP4 or FP8 blocks too.",
        ),
    ] = False,
    search: Annotated[
        bool, typer.Option("--search", help="Give each FP4 block the scale with the least error.")
    ] = False,
    calibration: Calibration = None,
    calibration_tokens: CalibrationTokens = CALIBRATION_TOKENS,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint's own files in OUT.")
    ] = False,
    revision: Revision = None,
    device: Device = None,
    json_path: Json = None,
) -> None:
    """Quantize a model, layer by layer, into the compressed-tensors format."""
    check_choice("--format", format, FORMATS)
    check_choice("--expert-format", expert_format or format, FORMATS)
    check_writable("--json", json_path)
    target = choose_device(device)
    with plain_errors(), _unwinding_on_signals():
        text = read_calibration(calibration)
        _require_transformers()
        from blockscale.hf._choice import Request
        from blockscale.hf._convert import convert

        formats, search = (format, expert_format or format), search or text is not None
        request = Request(
            "quantize",
            *formats,
            ignore or [],
            experts_only,
            search,
            for_engines=True,
            all_experts=all_experts,
        )
        summary = convert(
            model,
            out,
            request,
            revision=revision,
            device=target,
            overwrite=overwrite,
            calibration=text,
            calibration_tokens=calibration_tokens,
            track=track,
        )
    left = collections.defaultdict(list)
    for name, reason in summary.reasons.items():
        left[reason].append(name)
    report(
        dataclasses.asdict(summary),
        json_path,
        f"Wrote {out}: {summary.quantized_matrices} quantized matrices, {decimal(summary.bytes)}",
        *[f"Calibrated on {summary.calibration_tokens} tokens"] * (text is not None),
        *_line(
            "Reached by no token, so only searched", _in_short(summary.not_calibrated, every=True)
        ),
        *(f"Left unquantized, {why}: {', '.join(_in_short(names))}" for why, names in left.items()),
        *_line("Kept quantized as they were", _in_short(summary.kept_as_stored)),
        *_line("Not copied", summary.files_not_copied),
        *_line("Not replaced by the model's file of that name", summary.files_not_replaced),
        *summary.notes,
    )


def _in_short(names: list[str], *, every: bool = False) -> list[str]:
    """Names that differ only in their first number, or in `every`, are given as one and counted."""
    alike = collections.defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name, count=0 if every else 1)].append(name)
    return [f"{name} ({len(each)})" if len(each) > 1 else each[0] for name, each in alike.items()]


def _line(heading: str, names: list[str]) -> list[str]:
    return [f"{heading}: {', '.join(names)}"] if names else []


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """So that a partial folder is removed. A signal that is ignored, as by nohup, stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
