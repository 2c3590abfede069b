"""The entry points of the engines' plug-ins.

They do nothing outside `blockscale run`, unless BLOCKSCALE_EXPERTS is set. What goes wrong ends the
process: SGLang would only log an exception, and go on without.
"""

import importlib
import importlib.metadata

from blockscale.compat._engine_policy import is_among
from blockscale.compat._switches import switches

_RELEASES = {"vllm": ("0.35", "0.36"), "sglang": ("0.5.23", "1.0.1")}


def _untested(engine: str) -> str | None:
    """Says so, if the tests do not run on the installed release and the user has not allowed it."""
    release, tested = importlib.metadata.version(engine), _RELEASES[engine]
    if is_among(release, tested) or switches().allows_untested:
        return None
    return f"the plug-in was tested with {engine} {' and '.join(tested)}, got {release}"


def _install(engine: str) -> None:
    if not (switches().is_under_run or switches().experts):
        return
    try:
        importlib.import_module(f"blockscale.compat.{engine}").install(_untested(engine))
    except Exception as error:
        release = importlib.metadata.version(engine)
        raise SystemExit(
            f"blockscale: the plug-in does not fit {engine} {release}: {error}"
        ) from error


def vllm() -> None:
    _install("vllm")


def sglang() -> None:
    _install("sglang")
