"""What happens to a model: taking its dense layers once it is built, and the table once loaded."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention

from blockscale.compat._engine_policy import NO_STAND_IN, ONLY_UNDER_RUN, has_stand_in
from blockscale.compat._engine_report import Verdict, heading, table
from blockscale.compat._switches import switches
from blockscale.compat.sglang._dense import (
    Fp4LinearMethod,
    WeightOnlyLinearMethod,
    take_dense_layer,
)
from blockscale.compat.sglang._methods import ExpertsMethod
from blockscale.compat.sglang._policy import logger

_OUR_METHODS = ExpertsMethod, Fp4LinearMethod, WeightOnlyLinearMethod


def take_layers(model: Any) -> None:
    """And marks the first of each kind that has one of our methods, so that it is checked."""
    kinds = set()
    for name, module in model.named_modules():
        if isinstance(module, LinearBase):
            module.blockscale_verdict = (
                take_dense_layer(module)
                if switches().is_under_run
                else Verdict("dense", False, ONLY_UNDER_RUN)
            )
        if isinstance(getattr(module, "quant_method", None), _OUR_METHODS):
            module.blockscale_name = name
            if module.blockscale_verdict.what not in kinds:
                kinds.add(module.blockscale_verdict.what)
                module.blockscale_check = "due"


def _is_v4s_attention(module: Any) -> bool:
    return type(module).__name__ == "MQALayer"


def _verdicts(module: Any, parent: Any) -> Iterator[Verdict]:
    if hasattr(module, "blockscale_verdict"):
        yield module.blockscale_verdict
    elif isinstance(module, FusedMoE):
        is_plain = "Unquantized" in type(module.quant_method).__name__
        yield Verdict("experts", False, "not quantized" if is_plain else "the model chose a method")
    elif isinstance(module, RadixAttention) and not _is_v4s_attention(parent):
        yield Verdict("attention and caches", False, "the plug-in does not replace them")
    elif type(module).__name__ == "Indexer":
        yield Verdict("indexer top-k", False, "the plug-in replaces only DeepSeek-V4's")
    if _is_v4s_attention(module):
        yield Verdict("caches and compressors", False, "the plug-in does not replace them")
    if type(module).__name__ in ("Indexer", "C4Indexer"):
        is_ours = has_stand_in() and deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM
        why = "wherever SGLang calls DeepGEMM" if is_ours else NO_STAND_IN
        yield Verdict("indexer logits", is_ours, why)


def report(model: Any, is_logged: bool) -> None:
    modules = dict(model.named_modules())
    verdicts = (
        (name, verdict)
        for name, module in modules.items()
        for verdict in _verdicts(module, modules.get(name.rpartition(".")[0]))
    )
    model.blockscale_table = table(verdicts, "SGLang")
    checked = [
        module.blockscale_verdict.what
        for module in modules.values()
        if getattr(module, "blockscale_check", None) == "passed"
    ]
    if is_logged:
        logger.info("%s\n%s", heading(model, checked), model.blockscale_table)
