"""The entry points of the engines' plug-ins. They do nothing unless BLOCKSCALE_EXPERTS is set."""

import importlib
import importlib.metadata
import os

_SWITCH = "BLOCKSCALE_EXPERTS"
_OVERRIDE = "BLOCKSCALE_ALLOW_UNTESTED_ENGINE"
_INPUT_FORMATS = ("bf16", "fp8", "fastest")
_RELEASES = {"vllm": "0.35", "sglang": "0.5.23"}


def _turn_on(engine: str) -> None:
    """Ends the process if it cannot: SGLang would only log an exception, and go on without."""
    input_format = os.environ.get(_SWITCH)
    if not input_format:
        return
    if input_format not in _INPUT_FORMATS:
        choices = ", ".join(_INPUT_FORMATS)
        raise SystemExit(f"blockscale: {_SWITCH} must be one of {choices}, got {input_format!r}")
    release, tested = importlib.metadata.version(engine), _RELEASES[engine]
    if (
        not f"{release.partition('+')[0]}.".startswith(f"{tested}.")
        and os.environ.get(_OVERRIDE) != "1"
    ):
        raise SystemExit(
            f"blockscale: the plug-in was tested with {engine} {tested}, got {release}; "
            f"unset {_SWITCH}, or set {_OVERRIDE}=1 to try it"
        )
    try:
        importlib.import_module(f"blockscale.compat._{engine}").install(input_format)
    except Exception as error:
        raise SystemExit(
            f"blockscale: the plug-in does not fit {engine} {release}: {error!r}"
        ) from error


def vllm() -> None:
    _turn_on("vllm")


def sglang() -> None:
    _turn_on("sglang")
