"""Compares the first layer of each kind with `bs.reference`, called as SGLang calls it.

SGLang's loaders have no common place between filling the parameters and preparing them. So a layer
that is marked checks itself, as its method packs it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt import batch_invariant_ops
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput

import blockscale as bs
from blockscale.compat._engine_experts import EngineExperts
from blockscale.compat._engine_probes import ExpertsSample, Probe, check_row_order, checking
from blockscale.compat._engine_weight import naming


@contextlib.contextmanager
def checking_here(what: str, name: str) -> Iterator[None]:
    """A drafter loads once SGLang's invariant operators are on, and those lack float64."""
    was_invariant = batch_invariant_ops.is_batch_invariant_mode_enabled()
    if was_invariant:
        batch_invariant_ops.disable_batch_invariant_mode()
    try:
        with checking("SGLang", what, name), torch.no_grad():
            yield
    finally:
        if was_invariant:
            batch_invariant_ops.enable_batch_invariant_mode()


@contextlib.contextmanager
def packing(layer: Any, make_probe: Callable[[], Probe]) -> Iterator[None]:
    """Around the packing of a layer. Only a marked one is checked, and only at its first load."""
    name = getattr(layer, "blockscale_name", type(layer).__name__)
    what = layer.blockscale_verdict.what
    probe = None
    if getattr(layer, "blockscale_check", None) == "due":
        with checking_here(what, name):
            probe = make_probe()
    with naming(name):
        yield
    if probe is not None:
        with checking_here(what, name):
            probe()
        layer.blockscale_check = "passed"


def experts_probe(layer: Any, experts: EngineExperts, activation: bs.Activation) -> Probe:
    """For two of this rank's experts. No other rank takes part."""
    sample, name = ExpertsSample(layer, experts), f"w13_{experts.scheme.codes}"
    if experts.gate_up == "halves":
        check_row_order(
            getattr(layer, name),
            1 if layer.use_presharded_weights else layer.moe_tp_size,
            lambda parameter, gate: layer._weight_loader_impl(parameter, gate, name, "w1", 0),
        )

    def probe() -> None:
        routing = StandardTopKOutput(sample.weights, sample.ids, None)
        got = layer.run_moe_core(StandardDispatchOutput(sample.x, None, routing)).hidden_states
        sample.check(got, activation, routed_scale(layer))

    return probe


def routed_scale(layer: Any) -> float:
    """Over the standard dispatcher, models on a GPU leave this factor to the experts."""
    scale = layer.moe_runner_config.routed_scaling_factor
    return 1.0 if scale is None or layer.should_fuse_routed_scaling_factor_in_topk else float(scale)
