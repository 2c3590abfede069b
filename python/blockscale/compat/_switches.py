"""The variables that turn the engines' plug-ins on."""

import dataclasses
import os

UNDER_RUN = "BLOCKSCALE_UNDER_RUN"  # how `blockscale run` tells the processes that it starts
EXPERTS = "BLOCKSCALE_EXPERTS"
ALLOW_UNTESTED = "BLOCKSCALE_ALLOW_UNTESTED_ENGINE"
V4 = "BLOCKSCALE_V4"
_V4_DEFAULT = "layer"
_V4_CHOICES = ("layer", "kernels")
_INPUT_FORMATS = ("bf16", "fp8", "fastest")


@dataclasses.dataclass(frozen=True)
class Switches:
    is_under_run: bool
    experts: str | None  # an input format; "" leaves the experts to the engine
    allows_untested: bool
    v4: str  # whether DeepSeek-V4 gets our whole "layer", or the separate "kernels"


def _chosen(name: str, choices: tuple[str, ...]) -> str | None:
    value = os.environ.get(name)
    if value and value not in choices:
        raise SystemExit(f"blockscale: {name} must be one of {', '.join(choices)}, got {value!r}")
    return value


def switches() -> Switches:
    return Switches(
        os.getenv(UNDER_RUN) == "1",
        _chosen(EXPERTS, _INPUT_FORMATS),
        os.getenv(ALLOW_UNTESTED) == "1",
        _chosen(V4, _V4_CHOICES) or _V4_DEFAULT,
    )
