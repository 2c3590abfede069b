"""`blockscale eval`."""

import dataclasses
import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.filesize import decimal
from rich.table import Table

import blockscale as bs
from blockscale.checkpoint._compressed import FORMATS
from blockscale.checkpoint._files import CONFIG, Files
from blockscale.cli._info import describe_device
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
from blockscale.cli._texts import Calibration, CalibrationTokens, read_calibration, read_text
from blockscale.hf._evaluate import score
from blockscale.hf._limits import CALIBRATION_TOKENS

SAMPLE_TEXT = Path(__file__).with_name("sample.txt")


def evaluate(
    model: Annotated[str, typer.Argument(help="A folder, a safetensors file or a Hub id.")],
    format: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {', '.join(FORMATS)}; it may be repeated. By default, all."),
    ] = None,
    expert_format: Annotated[
        list[str] | None,
        typer.Option(help="Another one for the experts, tried with each; it may be repeated."),
    ] = None,
    search: Annotated[
        bool, typer.Option("--search", help="Also try FP4 with the search for block scales.")
    ] = False,
    calibration: Calibration = None,
    calibration_tokens: CalibrationTokens = CALIBRATION_TOKENS,
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="UTF-8. By default, a short sample."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The unquantized model, if MODEL is quantized already.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="The tokens in a window.")] = 512,
    revision: Revision = None,
    device: Device = None,
    json_path: Json = None,
) -> None:
    """Compare perplexity, KL divergence, size and speed with the unquantized model's."""
    for name in format or []:
        check_choice("--format", name, FORMATS)
    for name in expert_format or []:
        check_choice("--expert-format", name, FORMATS)
    check_writable("--json", json_path)
    target = choose_device(device)
    with plain_errors():
        content, other = read_text(text or SAMPLE_TEXT), read_calibration(calibration)
        if other == content:
            raise ValueError(f"{calibration}: is the text that is scored, which would flatter it")
        loaded = _load(model, revision, target)
        # These need transformers.
        from blockscale.hf._calibration import calibration_windows
        from blockscale.hf._tokenizer import tokenize
        from blockscale.hf._variants import variants

        encode = partial(tokenize, Files(model, revision), loaded.config)
        ids = encode(content)
        if getattr(loaded, "is_quantized", False):
            given = {
                "--format": format,
                "--expert-format": expert_format,
                "--search": search,
                "--calibration": calibration,
            }
            if option := next((name for name, value in given.items() if value), None):
                raise ValueError(f"the model is quantized already, so {option} does not apply")
            others: Iterable[tuple[str, Any]] = [("as stored", loaded)]
        else:
            windows = None
            if other is not None:
                windows = calibration_windows(loaded, encode(other), calibration_tokens)
            progress = partial(track, "Calibrating")
            others = variants(loaded, format or FORMATS, expert_format, search, windows, progress)
        reference = _reference(loaded, baseline, target)
        context = min(context, getattr(loaded.config, "max_position_embeddings", None) or context)
        rows = [
            score(name, each, reference, ids, context, partial(track, f"Scoring {name}"))
            for name, each in itertools.chain(_named(reference), others)
        ]
    table = Table("format", "perplexity", "KL", "weights", "tokens/s", box=box.SIMPLE_HEAD)
    for row in rows:
        divergence = "needs --baseline" if row.kl_divergence is None else f"{row.kl_divergence:.4f}"
        speed = f"{row.tokens_per_second:.1f}"
        table.add_row(
            row.format, f"{row.perplexity:.3f}", divergence, decimal(row.weight_bytes), speed
        )
    about = {"model": model, "device": describe_device(target), "tokens": len(ids) - 1}
    report(
        {**about, "context": context, "results": [dataclasses.asdict(row) for row in rows]},
        json_path,
        f"{model}: {about['tokens']} tokens in windows of {context}, on {about['device']}",
        table,
    )


def _load(source: str, revision: str | None, device: torch.device) -> Any:
    placement: dict[str, Any] = {} if device.type == "cpu" else {"device_map": device}
    model = bs.hf.load(source, revision=revision, **placement)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{source}: must be a causal language model, got {type(model).__name__}")
    try:
        with torch.no_grad():
            model(torch.zeros(1, 2, dtype=torch.long, device=model.device))
    except torch.OutOfMemoryError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError) as error:
        config = Files(source, revision).folder / CONFIG
        raise ValueError(f"{config}: the model that it describes does not run: {error}") from error
    return model


def _reference(model: Any, baseline: str | None, device: torch.device) -> Any | None:
    """The model that the others are compared with."""
    if getattr(model, "is_quantized", False):
        return None if baseline is None else _load(baseline, None, device)
    if baseline is not None:
        raise ValueError("the model is not quantized, so it is its own --baseline")
    return model


def _named(reference: Any | None) -> list[tuple[str, Any]]:
    if reference is None:
        return []
    is_plain = not getattr(reference, "is_quantized", False)
    return [(str(reference.dtype).removeprefix("torch.") if is_plain else "baseline", reference)]
