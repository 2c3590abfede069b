"""What happens to a model: taking its dense layers once it is built, and the table once loaded."""

import logging
from collections.abc import Iterator
from typing import Any

from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.radix_attention import RadixAttention

from blockscale.compat._engine_policy import NO_STAND_IN, ONLY_UNDER_RUN, has_stand_in
from blockscale.compat._engine_report import Verdict, heading, table
from blockscale.compat._switches import switches
from blockscale.compat.sglang._dense import Fp4LinearMethod, take_dense_layer
from blockscale.compat.sglang._methods import ExpertsMethod

logger = logging.getLogger("sglang.blockscale")

_INDEXERS = ("Indexer", "C4Indexer")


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
        if isinstance(getattr(module, "quant_method", None), ExpertsMethod | Fp4LinearMethod):
            module.blockscale_name = name
            if module.blockscale_verdict.what not in kinds:
                kinds.add(module.blockscale_verdict.what)
                module.blockscale_check = "due"


def _verdicts(module: Any) -> Iterator[Verdict]:
    if hasattr(module, "blockscale_verdict"):
        yield module.blockscale_verdict
    elif isinstance(module, FusedMoE):
        is_plain = "Unquantized" in type(module.quant_method).__name__
        yield Verdict("experts", False, "not quantized" if is_plain else "the model chose a method")
    elif isinstance(module, RadixAttention):
        yield Verdict("attention and caches", False, "the plug-in does not replace them")
    elif type(module).__name__ in _INDEXERS:
        is_ours = has_stand_in() and deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM
        why = "wherever SGLang calls DeepGEMM" if is_ours else NO_STAND_IN
        yield Verdict("indexer logits", is_ours, why)
        yield Verdict("indexer top-k", False, "the plug-in does not replace it")


def report(model: Any, is_logged: bool) -> None:
    modules = list(model.named_modules())
    model.blockscale_table = table(
        ((name, verdict) for name, module in modules for verdict in _verdicts(module)), "SGLang"
    )
    checked = [
        module.blockscale_verdict.what
        for _, module in modules
        if getattr(module, "blockscale_check", None) == "passed"
    ]
    if is_logged:
        logger.info("%s\n%s", heading(model, checked), model.blockscale_table)
