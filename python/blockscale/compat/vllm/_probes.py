"""Compares a loaded layer with `bs.reference`, called as vLLM calls it."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

import blockscale as bs
from blockscale.compat._engine_probes import (
    ExpertsSample,
    Probe,
    check_row_order,
    linear_probe,
    random_values,
)
from blockscale.compat.vllm._dense import kernel_of
from blockscale.compat.vllm._modular import BlockscaleExperts


def dense_probe(layer: Any) -> Probe:
    return linear_probe(
        kernel_of(layer).loaded(layer), lambda x: layer.quant_method.apply(layer, x, None)
    )


def experts_probe(layer: Any) -> Probe:
    """For two of this rank's experts. No other rank takes part."""
    method, experts = layer.quant_method, layer.quant_method.experts
    sample = ExpertsSample(layer, experts)
    local = sample.ids
    ids = (
        local
        if layer.expert_map is None
        else (layer.expert_map == local[..., None]).int().argmax(-1)
    )
    name, expert = f"w13_{experts.scheme.codes}", int(ids[0, 0])
    if experts.gate_up == "halves":
        check_row_order(
            getattr(layer, name),
            layer.moe_config.tp_size,
            lambda parameter, gate: layer.weight_loader(parameter, gate, name, "w1", expert),
        )

    def probe() -> None:
        alone = BlockscaleExperts(
            layer, method, moe_config=method.moe, quant_config=FusedMoEQuantConfig.make()
        )
        real = method.moe_kernel
        method.moe_kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), alone)
        got = layer.forward_modular(sample.x, sample.weights, ids)
        method.moe_kernel = real
        sample.check(got, method.activation)

    return probe


def top_k_probe(device: torch.device) -> Probe:
    def probe() -> None:
        k, logits = 512, random_values(2, 2048, device=device)
        lengths = torch.tensor([2000], dtype=torch.int32, device=device)
        got = torch.empty(2, k, dtype=torch.int32, device=device)
        SparseIndexerTopk("auto")(logits, lengths, 2, got, k, 2048)
        ends = torch.cat([lengths - 1, lengths])
        if not torch.equal(got, bs.reference.indexer.top_k(logits, ends, k).int()):
            raise ValueError("it selects other positions")

    return probe
