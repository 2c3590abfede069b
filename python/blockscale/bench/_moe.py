"""Cases for routing and the expert layer. A layer's shape is (tokens, local experts, H, I)."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

import blockscale as bs
from blockscale.bench import _humming, _triton_kernels
from blockscale.bench._cache import kept
from blockscale.bench._case import Call, Case, Rival, Workload, random_values
from blockscale.bench._models import GPT_OSS, ExpertLayer, Model
from blockscale.bench._operands import VARIANTS
from blockscale.bench._timing import copy_count

_DISTINCT = 4  # experts; the others are copies of these
RANKS = 8
LEAST_TURNS = 8  # routings that a figure is the mean of
_HOT_EXPERTS = 8
CHECKED_TOKENS = 64
# Under FP8, a row's largest value may round the other way than in the reference, and so all do.
_TOLERANCES = {"bf16": 5e-3, "fp8": 4e-2}
# A peer rounds its sums to bfloat16, and to FP8 with other scales or not at all.
_PEER_TOLERANCES = {"bf16": 2e-2, "fp8": 0.12}


@dataclasses.dataclass(frozen=True)
class _Load:
    variant: str
    layer: ExpertLayer
    local: int  # experts
    tokens: int
    is_masked: bool = False
    is_skewed: bool = False


@dataclasses.dataclass(frozen=True)
class _Weights:
    plain: list[bs.QTensor]  # the distinct experts
    packed: list[bs.PackedWeight]
    biases: list[Tensor]

    @property
    def expert_bytes(self) -> int:
        return sum(w.data.nbytes + w.scales.nbytes for w in self.plain) // _DISTINCT


@kept
def make_weights(variant: str, layer: ExpertLayer, device: torch.device) -> _Weights:
    chosen = VARIANTS[variant]
    shapes = layer.weight_shapes
    plain = [
        chosen.quantize_weight(random_values(_DISTINCT, n, k, device=device) * k**-0.5)
        for n, k in shapes
    ]
    orders = ("interleaved" if layer.activation.is_gated else None, None)
    packed = [
        bs.pack(w, input_format=chosen.input_format, gate_up=order)
        for w, order in zip(plain, orders, strict=True)
    ]
    biases = [random_values(_DISTINCT, n, device=device) for n, _ in shapes if layer.has_biases]
    copied = torch.arange(layer.experts, device=device) % _DISTINCT
    return _Weights(plain, *_pytree.tree_map(lambda t: t[copied], (packed, biases)))


def _choose(load: _Load, device: torch.device) -> Tensor:
    merits = torch.rand(load.tokens, load.layer.experts, device=device)
    if load.is_skewed:
        hot = torch.randperm(load.layer.experts, device=device)[:_HOT_EXPERTS]
        merits[:, hot] += merits[:, hot] < 0.6
    return merits.topk(load.layer.top_k).indices.int()


def activate(gate: Tensor, up: Tensor, rule: bs.Activation) -> Tensor:
    if isinstance(rule, bs.ReLU2):
        return up.relu().square()
    if isinstance(rule, bs.GeGLU):
        return torch.nn.functional.gelu(gate, approximate=rule.approximate) * up
    limit = rule.limit or math.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (rule.alpha * gate).sigmoid() * (up + rule.up_offset)


def _activate(sums: Tensor, rule: bs.Activation) -> Tensor:
    gate, up = (sums[..., ::2], sums[..., 1::2]) if rule.is_gated else (sums, sums)
    return activate(gate, up, rule)


def _unfused(rule: bs.Activation, x: Tensor, packed: Any, biases: Any, *routing: Tensor) -> Tensor:
    """The same layer from `grouped_linear` and PyTorch."""
    weights, ids = routing
    experts = packed[0].shape[0]
    chosen, order = ids.flatten().sort()
    offsets = torch.searchsorted(chosen, torch.arange(experts + 1, device=x.device), out_int32=True)

    def product(rows: Tensor, step: int) -> Tensor:
        sums = bs.grouped_linear(rows, packed[step], offsets)
        return sums + biases[step][chosen.clamp(max=experts - 1)] if biases else sums

    results = product(_activate(product(x[order // ids.shape[1]], 0), rule), 1)
    results = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, ids.shape)
    return torch.bmm(weights.where(ids < experts, 0).to(x.dtype)[:, None], results)[:, 0]


def _unfused_masked(
    rule: bs.Activation, hint: int, x: Any, packed: Any, _: Any, counts: Any
) -> Tensor:
    h = _activate(bs.masked_linear(x, packed[0], counts, expected_rows=hint), rule)
    return bs.masked_linear(h, packed[1], counts, expected_rows=hint)


def _named(biases: list[Tensor]) -> dict[str, Any]:
    return dict(zip(("gate_up_bias", "down_bias"), biases, strict=False))


def _error(load: _Load, made: _Weights, x: Any, routing: tuple[Tensor, ...], y: Tensor) -> float:
    options = {
        "layout": "interleaved",
        "input_format": made.packed[0].input_format,
        "activation": load.layer.activation,
        **_named(made.biases),
    }
    gate_up, down = made.plain
    if load.is_masked:
        counts = routing[0][:_DISTINCT]
        expected = bs.reference.masked_moe(x[:_DISTINCT], gate_up, down, counts, **options)
        y = y[:_DISTINCT].where(expected != 0, 0)
    else:
        x, weights, ids, y = (t[:CHECKED_TOKENS] for t in (x, *routing, y))
        ids = (ids % _DISTINCT).where(ids < load.local, -1)
        expected = bs.reference.moe(x, gate_up, down, weights, ids, **options)
    return float((y - expected).norm() / expected.norm().clamp(min=1e-30))


def _prepare(load: _Load, device: torch.device) -> Workload:
    layer, local, rule = load.layer, load.local, load.layer.activation
    made = make_weights(load.variant, layer, device)
    likely = min(local, load.tokens * layer.top_k * local / layer.experts)
    x: Any = random_values(*[local] * load.is_masked, load.tokens, layer.hidden, device=device)
    x = bs.quantize_fp8(x) if load.is_masked else x
    weights = torch.rand(load.tokens, layer.top_k, device=device)
    turns, all_counts = [], []
    for turn in range(max(copy_count(likely * made.expert_bytes), LEAST_TURNS)):
        # A rank's share of the experts takes turns with the other shares.
        share = slice(turn * local % layer.experts, turn * local % layer.experts + local)
        ids = _choose(load, device)
        if turn == 0:
            ids[0, 0] *= ids[0].min() < _DISTINCT  # so that the check has something to see
        counts = ids.flatten().bincount(minlength=local)[:local].int()
        own = _pytree.tree_map(lambda t, share=share: t[share], (made.packed, made.biases))
        turns.append((x, *own, *([counts] if load.is_masked else [weights, ids])))
        all_counts.append(counts)
    rows, hit = (
        int(t.sum()) / len(turns) for t in (torch.cat(all_counts), torch.cat(all_counts) > 0)
    )
    hint = math.ceil(rows / local)
    function: Any = (
        functools.partial(bs.masked_moe, expected_rows=hint) if load.is_masked else bs.moe
    )

    def ours(x: Any, packed: Any, biases: Any, *routing: Tensor) -> Any:
        return function(x, *packed, *routing, activation=rule, **_named(biases))

    peer = (
        functools.partial(_unfused_masked, rule, hint)
        if load.is_masked
        else functools.partial(_unfused, rule)
    )
    token_bytes = 3 * rows if load.is_masked else 4 * load.tokens
    return Workload(
        Call(ours, turns[0], turns),
        {"unfused": Call(peer, turns[0], turns)},
        functools.partial(_error, load, made, x, turns[0][3:]),
        _TOLERANCES[made.packed[0].input_format],
        moved_bytes=round(hit * made.expert_bytes + token_bytes * layer.hidden),
        flops=round(2 * rows * sum(n * k for n, k in layer.weight_shapes)),
        operands=(x, made.plain, weights, [turn[-1] for turn in turns]),
    )


def _rivals(load: _Load) -> tuple[Rival, ...]:
    if load.variant == "fp8":
        return ()
    tolerance = _PEER_TOLERANCES[VARIANTS[load.variant].input_format]
    rivals = _humming.expert_layer(load.variant, load.layer, load.tokens, tolerance)
    if load.variant.startswith("mxfp4"):
        rivals += _triton_kernels.expert_layer(load.layer, load.tokens, tolerance)
    return rivals


def _case(operation: str, label: str, load: _Load) -> Case:
    shape = (load.tokens, load.local, load.layer.hidden, load.layer.width)
    rivals = _rivals(load) if operation == "moe" else ()
    return Case(operation, label, shape, functools.partial(_prepare, load), rivals)


def fitted(layer: ExpertLayer, on_gpu: bool) -> ExpertLayer:
    if on_gpu:
        return layer
    return dataclasses.replace(
        layer, experts=32, hidden=min(layer.hidden, 1024), width=min(layer.width, 512)
    )


def cases(model: Model, on_gpu: bool, variants: list[str], token_counts: list[int]) -> list[Case]:
    layer = fitted(model.expert_layer, on_gpu)
    return [
        _case("moe", variant, _Load(variant, layer, layer.experts, tokens))
        for variant, tokens in itertools.product(variants, token_counts)
    ]


def whole(model: Model, on_gpu: bool) -> list[Case]:
    counts = [1, 8, 64, 512, 8192] if on_gpu else [1, 64]
    return cases(model, on_gpu, ["mxfp4 x to fp8", "nvfp4", "fp8"], counts)


def shards(model: Model, on_gpu: bool) -> list[Case]:
    """What one of 8 GPUs runs."""
    layer, other = fitted(model.expert_layer, on_gpu), fitted(GPT_OSS, on_gpu)
    thin, other_thin = (
        dataclasses.replace(each, width=math.ceil(each.width / RANKS / 32) * 32)
        for each in (layer, other)
    )
    made = []
    for variant in ["mxfp4 x to fp8", "nvfp4"]:
        loads = {
            "TP 8": _Load(variant, thin, thin.experts, 0),
            "TP 8, skewed": _Load(variant, thin, thin.experts, 0, is_skewed=True),
            "EP 8": _Load(variant, layer, layer.experts // RANKS, 0),
            "EP 8, masked": _Load(variant, layer, layer.experts // RANKS, 0, is_masked=True),
            "gpt-oss TP 8": _Load(variant.replace("nv", "mx"), other_thin, other.experts, 0),
        }
        made += [
            _case("moe-shards", f"{name}, {load.variant}", dataclasses.replace(load, tokens=tokens))
            for name, load in loads.items()
            for tokens in ([1, 4, 16, 64, 256] if on_gpu else [16])
        ]
    return made


def activations(model: Model, on_gpu: bool) -> list[Case]:
    """Experts without a gate are half as wide again, so that all have the same bytes."""
    layer = fitted(model.expert_layer, on_gpu)
    layers = {
        "SwiGLU": layer,
        "GeGLU": dataclasses.replace(layer, activation=bs.GeGLU()),
        "GeGLU by erf": dataclasses.replace(layer, activation=bs.GeGLU("none")),
        "ReLU2": dataclasses.replace(layer, activation=bs.ReLU2(), width=layer.width * 3 // 2),
    }
    return [
        _case("moe-activations", f"{name}, {variant}", _Load(variant, each, each.experts, tokens))
        for variant in ["nvfp4", "mxfp4 x to fp8"]
        for name, each in layers.items()
        for tokens in ([1, 8, 64, 512, 8192] if on_gpu else [8])
    ]


def _torch_route(top_k: int, logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = torch.nn.functional.softplus(logits).sqrt()
    ids = (scores + bias).topk(top_k).indices
    weights = scores.gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True), ids


def _prepare_route(tokens: int, layer: ExpertLayer, device: torch.device) -> Workload:
    inputs = (
        torch.randn(tokens, layer.experts, device=device),
        torch.rand(layer.experts, device=device),
    )

    def error(result: tuple[Tensor, Tensor]) -> float:
        """The share of the weights that differ. Near a tie, float32 may choose otherwise."""
        expected = bs.reference.route(inputs[0], layer.top_k, "sqrtsoftplus", bias=inputs[1])
        is_same = result[0].double().isclose(expected[0], rtol=1e-5) & (result[1] == expected[1])
        return 1 - float(is_same.float().mean())

    return Workload(
        Call(lambda logits, bias: bs.route(logits, layer.top_k, "sqrtsoftplus", bias=bias), inputs),
        {"torch": Call(functools.partial(_torch_route, layer.top_k), inputs)},
        error,
        1e-3,
        moved_bytes=inputs[0].nbytes + 8 * tokens * layer.top_k,
    )


def route(model: Model, on_gpu: bool) -> list[Case]:
    layer = model.expert_layer
    return [
        Case(
            "route", "sqrtsoftplus", (t, layer.experts), functools.partial(_prepare_route, t, layer)
        )
        for t in ([1, 8, 128, 8192] if on_gpu else [1, 128])
    ]
