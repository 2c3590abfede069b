"""The variables that turn the engines' plug-ins on."""

import dataclasses
import os

UNDER_RUN = "BLOCKSCALE_UNDER_RUN"  # how `blockscale run` tells the processes that it starts
EXPERTS = "BLOCKSCALE_EXPERTS"
ALLOW_UNTESTED = "BLOCKSCALE_ALLOW_UNTESTED_ENGINE"
_INPUT_FORMATS = ("bf16", "fp8", "fastest")


@dataclasses.dataclass(frozen=True)
class Switches:
    is_under_run: bool
    experts: str | None  # an input format; "" leaves the experts to the engine
    allows_untested: bool


def switches() -> Switches:
    experts = os.environ.get(EXPERTS)
    if experts and experts not in _INPUT_FORMATS:
        choices = ", ".join(_INPUT_FORMATS)
        raise SystemExit(f"blockscale: {EXPERTS} must be one of {choices}, got {experts!r}")
    return Switches(os.getenv(UNDER_RUN) == "1", experts, os.getenv(ALLOW_UNTESTED) == "1")
