"""Takes the parts of DeepSeek-V4's layers, other than their weights' products, and checks them.

Each part's module has `take`, which returns a reason if it declines, and `check`. It is imported,
and its hooks are checked, only for a model that has the part: SGLang's modules for V4 read their
settings as they are imported, and other models should not depend on them.
"""

import dataclasses
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from sglang.srt.arg_groups.choices import add_deterministic_attention_backend_choices
from sglang.srt.runtime_context import get_exec

from blockscale.compat._engine_hooks import check_hooks
from blockscale.compat._engine_policy import ONLY_UNDER_RUN
from blockscale.compat._engine_report import Verdict
from blockscale.compat._switches import V4, switches
from blockscale.compat.sglang._hooks import ATTENTION_HOOKS, HYPER_HOOKS, TOP_K_HOOKS
from blockscale.compat.sglang._policy import logger, why_not_hopper
from blockscale.compat.sglang._probes import checking_here


@dataclasses.dataclass(frozen=True)
class _Part:
    what: str
    holder: str  # the name of SGLang's class
    ours: str  # the name of our module
    hooks: dict[str, str]
    stock: str

    def holders(self, model: Any) -> Iterator[tuple[str, Any]]:
        for name, module in model.named_modules():
            if any(kind.__name__ == self.holder for kind in type(module).__mro__):
                yield name, module

    def module(self) -> Any:
        return importlib.import_module(f"{__package__}.{self.ours}")


_ATTENTION = _Part("sparse attention", "MQALayer", "_attention", ATTENTION_HOOKS, "FlashMLA")
_PARTS = (
    _Part("hyper-connections", "DeepseekV4DecoderLayerBase", "_hyper", HYPER_HOOKS, "TileLang"),
    _ATTENTION,
    _Part("indexer top-k", "C4Indexer", "_top_k", TOP_K_HOOKS, "SGLang's own"),
)


def _why_not_wanted() -> str | None:
    if not switches().is_under_run:
        return ONLY_UNDER_RUN
    return why_not_hopper() if switches().v4 == "layer" else f"{V4} is {switches().v4}"


def _check_hooks(part: _Part) -> None:
    try:
        check_hooks(part.hooks)
    except RuntimeError as error:
        raise RuntimeError(
            f"blockscale: {error}; set {V4}=kernels, to leave V4's {part.what} with SGLang"
        ) from error


def take_v4(model: Any) -> None:
    """Before the load."""
    is_deterministic = get_exec().deterministic.enable_deterministic_inference
    unwanted = _why_not_wanted()
    for part in _PARTS:
        holders = [holder for _, holder in part.holders(model)]
        if holders and not unwanted:
            _check_hooks(part)
        for holder in holders:
            why = unwanted or part.module().take(holder, model)
            if why and is_deterministic and part is _ATTENTION:
                raise ValueError(
                    f"blockscale: DeepSeek-V4 is deterministic only with our attention, but {why}"
                )
            ours = f"in place of {part.stock}"
            holder.blockscale_verdict = Verdict(part.what, why is None, why or ours)


def check_v4(model: Any) -> None:
    """After the load, the first of each part that is ours."""
    for part in _PARTS:
        for name, holder in part.holders(model):
            if holder.blockscale_verdict.is_ours:
                with checking_here(part.what, name):
                    part.module().check(holder)
                holder.blockscale_check = "passed"
                break


@functools.cache
def allow_deterministic_v4() -> None:
    """SGLang refuses that mode for V4's backend. `take_v4` still does, if FlashMLA would run."""
    add_deterministic_attention_backend_choices(["dsv4"])
    logger.warning(
        "blockscale: SGLang alone has no deterministic mode for DeepSeek-V4. Our kernels are "
        "batch-invariant, but SGLang does not promise that its compressors are."
    )
