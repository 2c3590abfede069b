"""The options of `quantize` and `eval` that take a text."""

from pathlib import Path
from typing import Annotated

import typer

from blockscale.hf._limits import MOST_CALIBRATION_BYTES

Calibration = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="A text in UTF-8. FP4 weights are then fitted to their inputs on this text.",
    ),
]
CalibrationTokens = Annotated[
    int, typer.Option(min=1, help="The most tokens to take, from all over that text.")
]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: is not UTF-8: {error}") from None


def read_calibration(path: Path | None) -> str | None:
    if path is None:
        return None
    if (size := path.stat().st_size) > MOST_CALIBRATION_BYTES:
        raise ValueError(
            f"{path}: a text for calibration may have {MOST_CALIBRATION_BYTES} bytes, got {size}"
        )
    if not (text := read_text(path)).strip():
        raise ValueError(f"{path}: holds no text to calibrate on")
    return text
