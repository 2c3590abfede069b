"""`blockscale eval`."""

import copy
import dataclasses
from collections.abc import Iterator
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
from blockscale.hf._evaluate import score

SAMPLE_TEXT = Path(__file__).with_name("sample.txt")


def evaluate(
    model: Annotated[str, typer.Argument(help="A folder, a safetensors file or a Hub id.")],
    format: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {', '.join(FORMATS)}; it may be repeated. By default, all."),
    ] = None,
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
    check_writable("--json", json_path)
    target = choose_device(device)
    with plain_errors():
        content = _read_text(text or SAMPLE_TEXT)
        loaded = _load(model, revision, target)
        from blockscale.hf._tokenizer import tokenize  # which needs transformers

        ids = tokenize(Files(model, revision), loaded.config, content)
        context = min(context, getattr(loaded.config, "max_position_embeddings", None) or context)
        rows = [
            score(name, each, reference, ids, context, partial(track, f"Scoring {name}"))
            for name, each, reference in _models(loaded, format, baseline, target)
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


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: is not UTF-8: {error}") from None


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


def _models(
    model: Any, formats: list[str] | None, baseline: str | None, device: torch.device
) -> Iterator[tuple[str, Any, Any | None]]:
    """Each one's name, itself, and the model that it is compared with."""
    is_quantized = getattr(model, "is_quantized", False)
    if is_quantized and formats:
        raise ValueError("the model is quantized already, so --format does not apply")
    if not is_quantized and baseline is not None:
        raise ValueError("the model is not quantized, so it is its own --baseline")
    reference = None if is_quantized else model
    if baseline is not None:
        reference = _load(baseline, None, device)
    if reference is not None:
        is_plain = not getattr(reference, "is_quantized", False)
        name = str(reference.dtype).removeprefix("torch.") if is_plain else "baseline"
        yield name, reference, reference
    if is_quantized:
        yield "as stored", model, reference
        return
    for format in dict.fromkeys(formats or FORMATS):
        # The copy shares the parameters, which quantizing only drops.
        shared: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
        yield format, bs.hf.quantize(copy.deepcopy(model, shared), format), model
