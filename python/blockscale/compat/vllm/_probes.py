"""Compares a loaded layer with `bs.reference`, called as vLLM calls it.

A probe is made before the layer's weights are packed, and is run afterwards. It raises if the
results differ, which would mean that a release has changed what a parameter or a call means.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

import blockscale as bs
from blockscale.compat.vllm._dense import kernel_of
from blockscale.compat.vllm._modular import BlockscaleExperts

Probe = Callable[[], None]

_TOKENS = 8
_ROWS = 128  # of a dense weight, at each of its ends
# A bfloat16 result is off by 0.002. An FP8 h has noise of 0.03, and where its row's largest value
# differs in the last bit, that noise is not the reference's. A wrong factor shows through it.
_ERRORS, _FACTOR_ERROR = {"bf16": 0.01, "fp8": 0.08}, 0.02


def _random(*shape: int, device: torch.device) -> Tensor:
    """It leaves the engine's seed alone."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)


def _inputs(columns: int, device: torch.device) -> Tensor:
    """They are exact in FP8, so that no input format changes them."""
    return _random(_TOKENS, columns, device=device).to(torch.float8_e4m3fn).bfloat16()


def _compare(got: Tensor, expected: Tensor, most: float) -> None:
    error, size = got.double() - expected, expected.norm()
    underflow = torch.finfo(got.dtype).tiny * got.numel()
    if not error.norm() <= most * size + underflow:
        raise ValueError(f"its relative error is {error.norm() / size:.2g}, and {most} is allowed")
    if (bias := (error * expected).sum()).abs() > (_FACTOR_ERROR * size + underflow) * size:
        raise ValueError(f"it is {1 + bias / size**2:.3g} times too large")


def dense_probe(layer: Any) -> Probe:
    w = kernel_of(layer).loaded(layer)
    x = _inputs(w.shape[1], w.device)
    ends = (slice(0, _ROWS), slice((len(w) - 1) // _ROWS * _ROWS, None))
    expected = [bs.reference.linear(x, w[end]) for end in ends]

    def probe() -> None:
        got = layer.quant_method.apply(layer, x, None)
        for end, values in zip(ends, expected, strict=True):
            _compare(got[:, end], values, _ERRORS["bf16"])

    return probe


def _check_row_order(layer: Any, expert: int) -> None:
    """The reference reads the same parameters, so only vLLM's loader can tell gate from up."""
    name = f"w13_{layer.quant_method.experts.scheme.codes}"
    codes = getattr(layer, name)
    scratch = torch.nn.Parameter(torch.zeros_like(codes.data[:1]), requires_grad=False)
    vars(scratch).update(vars(codes))
    gate = (layer.moe_config.tp_size * codes.shape[1] // 2, codes.shape[2])
    ones = torch.ones(gate, dtype=torch.uint8, device=codes.device).view(codes.dtype)
    layer.weight_loader(scratch, ones, name, "w1", expert)
    first, second = scratch.data.view(torch.uint8)[0].chunk(2)
    if not first.all() or second.any():
        raise ValueError("vLLM's loader does not put the gate's rows first")


def experts_probe(layer: Any) -> Probe:
    """For two of this rank's experts. No other rank takes part."""
    method, experts = layer.quant_method, layer.quant_method.experts
    gate_up, down = (
        bs.QTensor(w.format, w.data.clone(), w.scales.clone(), w.global_scale, w.block)
        for w in (whole[:2] for whole in experts.plain(layer))
    )
    device, count = down.device, len(down)
    x = _inputs(down.shape[1], device).to(layer.params_dtype)
    weights = _random(_TOKENS, count, device=device).sigmoid()
    local = torch.arange(count, dtype=torch.int32, device=device).repeat(_TOKENS, 1)
    ids = (
        local
        if layer.expert_map is None
        else (layer.expert_map == local[..., None]).int().argmax(-1)
    )
    _check_row_order(layer, int(ids[0, 0]))

    def probe() -> None:
        alone = BlockscaleExperts(
            layer, experts, moe_config=method.moe, quant_config=FusedMoEQuantConfig.make()
        )
        real = method.moe_kernel
        method.moe_kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), alone)
        got = layer.forward_modular(x, weights, ids)
        method.moe_kernel = real
        biases = {name: b[:2] for name, b in experts.biases(layer).items() if b is not None}
        input_format = experts.weights["w2"].input_format
        expected = bs.reference.moe(
            x,
            gate_up,
            down,
            weights,
            local,
            activation=bs.SwiGLU(layer.swiglu_limit or None),
            input_format=input_format,
            **biases,
        )
        _compare(got, expected, _ERRORS[input_format])

    return probe


def top_k_probe(device: torch.device) -> Probe:
    def probe() -> None:
        k, logits = 512, _random(2, 2048, device=device)
        lengths = torch.tensor([2000], dtype=torch.int32, device=device)
        got = torch.empty(2, k, dtype=torch.int32, device=device)
        SparseIndexerTopk("auto")(logits, lengths, 2, got, k, 2048)
        ends = torch.cat([lengths - 1, lengths])
        if not torch.equal(got, bs.reference.indexer.top_k(logits, ends, k).int()):
            raise ValueError("it selects other positions")

    return probe
