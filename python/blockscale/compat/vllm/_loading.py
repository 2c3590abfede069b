"""What happens once a model is loaded: taking its dense layers, checking ours, and the table."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase

from blockscale.compat._engine_policy import NO_STAND_IN, ONLY_UNDER_RUN, has_stand_in
from blockscale.compat._engine_probes import Probe, checking
from blockscale.compat._engine_report import Verdict, heading, table
from blockscale.compat._switches import switches
from blockscale.compat.vllm._dense import (
    DenseKernel,
    is_block_fp8,
    kernel_of,
    take_dense_layer,
    take_for_v4,
)
from blockscale.compat.vllm._policy import why_not_the_indexer_here
from blockscale.compat.vllm._probes import dense_probe, experts_probe, top_k_probe
from blockscale.compat.vllm._top_k import top_k_verdict
from blockscale.compat.vllm.v4._choice import why_not_whole

_MakeProbe = Callable[[Any], Probe] | None


def _logits_verdict() -> Verdict:
    why = why_not_the_indexer_here() or (None if has_stand_in() else NO_STAND_IN)
    return Verdict("indexer logits", why is None, why or "in place of DeepGEMM")


def _v4_verdict(layer: Any) -> Verdict:
    verdict: Verdict | None = getattr(layer, "blockscale_layer", None)
    if verdict is not None:
        return verdict
    why = why_not_whole(get_current_vllm_config()) or "the model is of another class"
    return Verdict("V4 layers", False, why)


def _decide(module: Any, device: torch.device) -> Iterator[tuple[Verdict, _MakeProbe]]:
    """For each part of a module, who runs it, and how to check it if that is our plug-in."""
    if (verdict := getattr(module, "blockscale_verdict", None)) is not None:
        yield verdict, experts_probe if verdict.is_ours else None
    elif type(module).__name__ == "DeepseekV4DecoderLayer":
        yield _v4_verdict(module), None
    elif hasattr(module, "blockscale_is_replaced"):  # by our V4 layer, which borrows its weight
        if isinstance(module, LinearBase) and is_block_fp8(module):
            yield take_for_v4(module), dense_probe
    elif isinstance(module, AttentionLayerBase):
        yield (
            Verdict("attention and caches", False, "blockscale runs them only in a whole V4 layer"),
            None,
        )
    elif isinstance(module, LinearBase) or hasattr(module, "scheme"):
        if not switches().is_under_run:
            yield Verdict("dense", False, ONLY_UNDER_RUN), None
            return
        verdict = take_dense_layer(module, has_stand_in())
        yield verdict, dense_probe if isinstance(kernel_of(module), DenseKernel) else None
    elif hasattr(module, "topk_backend") and hasattr(module, "topk_tokens"):
        if not switches().is_under_run:
            yield Verdict("indexer", False, ONLY_UNDER_RUN), None
            return
        yield _logits_verdict(), None
        verdict = top_k_verdict(module)
        yield verdict, (lambda _: top_k_probe(device)) if verdict.is_ours else None


def finish_loading(model: Any, device: torch.device, prepare: Callable[[], None]) -> None:
    """Around vLLM's `prepare`, which packs the weights. A reload finds everything decided."""
    if hasattr(model, "blockscale_table"):
        prepare()
        return
    verdicts: list[tuple[str, Verdict]] = []
    probes: dict[str, tuple[str, Probe]] = {}  # for the first layer of each kind
    for name, module in model.named_modules():
        for verdict, make_probe in _decide(module, device):
            verdicts.append((name, verdict))
            if make_probe is not None and verdict.what not in probes:
                with checking("vLLM", verdict.what, name):
                    probes[verdict.what] = name, make_probe(module)
    prepare()
    for what, (name, probe) in probes.items():
        with checking("vLLM", what, name):
            probe()
    model.blockscale_table = table(verdicts, "vLLM")
    init_logger("vllm.blockscale").info_once(
        "%s\n%s", heading(model, probes), model.blockscale_table
    )
