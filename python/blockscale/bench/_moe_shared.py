"""Cases for the whole feed-forward half: the router, and the routed and shared experts.

A shape is (tokens, experts, H, I).
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

import blockscale as bs
from blockscale.bench import _moe
from blockscale.bench._case import Call, Case, Workload, random_values
from blockscale.bench._models import ExpertLayer, Model
from blockscale.bench._timing import copy_count

_VARIANT = "mxfp4 x to fp8"
_ROUTE_SCALE = 1.5
# FP8 weights' sums pass through bfloat16, so one token's h often rounds otherwise as a whole.
_TOLERANCE = 6e-2


def _route(layer: ExpertLayer, x: Tensor, router: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    logits = bs.linear(x, router, out_dtype=torch.float32)
    return bs.route(logits, layer.top_k, "sqrtsoftplus", bias=bias, scale=_ROUTE_SCALE)


def _ours(layer: ExpertLayer, x: Tensor, gate: Any, experts: bs.Experts) -> Tensor:
    """As `bs.v4.Layer` runs it."""
    weight, bias = gate
    router = bs.Router(weight, layer.top_k, "sqrtsoftplus", bias=bias, scale=_ROUTE_SCALE)
    return experts.routed(x, router)


def _route_apart(layer: ExpertLayer, x: Tensor, gate: Any, experts: bs.Experts) -> Tensor:
    return experts.forward(x, *_route(layer, x, *gate))


def _without_shared(layer: ExpertLayer, x: Tensor, gate: Any, experts: bs.Experts) -> Tensor:
    return experts.forward(x, *_route(layer, x, *gate), shared=None)


def _apart(layer: ExpertLayer, x: Tensor, gate: Any, experts: bs.Experts) -> Tensor:
    """The shared expert from `linear` and PyTorch."""
    assert experts.shared is not None
    gate_up, down = experts.shared
    gates, ups = bs.linear(x, gate_up).chunk(2, -1)
    h = _moe.activate(gates, ups, layer.activation)
    return _without_shared(layer, x, gate, experts) + bs.linear(h, down)


def _prepare(layer: ExpertLayer, tokens: int, device: torch.device) -> Workload:
    made = _moe.make_weights(_VARIANT, layer, device)
    router = random_values(layer.experts, layer.hidden, device=device) * layer.hidden**-0.5
    gate = router, torch.rand(layer.experts, device=device) / 100
    plain = [
        bs.quantize_fp8(random_values(n, k, device=device) * k**-0.5, block=(128, 128))
        for n, k in layer.weight_shapes
    ]
    shared = [bs.pack(w) for w in plain]
    dense_bytes = router.nbytes + sum(w.nbytes for w in shared)
    # Each turn has its own dense weights, and an x that chooses other experts.
    likely_bytes = dense_bytes + min(layer.experts, tokens * layer.top_k) * made.expert_bytes
    turns: list[tuple[Any, ...]] = []
    for _ in range(max(copy_count(likely_bytes), _moe.LEAST_TURNS)):
        own_gate, own_shared = _pytree.tree_map(torch.clone, (gate, shared))
        x = random_values(tokens, layer.hidden, device=device)
        experts = bs.Experts(*made.packed, activation=layer.activation, shared=own_shared)
        turns.append((x, own_gate, experts))
    routings = [_route(layer, turn[0], *gate) for turn in turns]
    hit = sum(len(ids.unique()) for _, ids in routings) / len(turns)

    def error(y: Tensor) -> float:
        """For our routing: near a tie, the reference's may differ."""
        x, weights, ids, y = (t[: _moe.CHECKED_TOKENS] for t in (turns[0][0], *routings[0], y))
        gate_up, down = made.plain
        expected = bs.reference.moe(
            x,
            gate_up,
            down,
            weights,
            ids % len(down),
            layout="interleaved",
            input_format="fp8",
            activation=layer.activation,
            shared=plain,
        )
        return float((y - expected).norm() / expected.norm())

    def call(function: Any) -> Call:
        return Call(functools.partial(function, layer), turns[0], turns)

    products = 6 * (layer.top_k + 1) * layer.width + 2 * layer.experts
    return Workload(
        call(_ours),
        {
            "route apart": call(_route_apart),
            "shared apart": call(_apart),
            "no shared": call(_without_shared),
        },
        error,
        _TOLERANCE,
        moved_bytes=round(hit * made.expert_bytes) + dense_bytes + 4 * tokens * layer.hidden,
        flops=products * tokens * layer.hidden,
    )


def whole(model: Model, on_gpu: bool) -> list[Case]:
    full = _moe.fitted(model.expert_layer, on_gpu)
    thin = dataclasses.replace(full, width=max(full.width // _moe.RANKS, 32))
    layers = {"full width": full, "TP 8": thin}
    return [
        Case(
            "moe-shared",
            name,
            (tokens, layer.experts, layer.hidden, layer.width),
            functools.partial(_prepare, layer, tokens),
        )
        for name, layer in layers.items()
        for tokens in ([1, 8, 64, 8192] if on_gpu else [1, 8])
    ]
