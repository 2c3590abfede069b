"""Routing and the expert layer."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blockscale._checks import bad, check_choice
from blockscale._ops.activation import PLAIN_SWIGLU, Activation, GeGLU, ReLU2, check_activation
from blockscale._ops.router import Router
from blockscale._tensors.qtensor import QTensor
from blockscale.reference._linear import linear
from blockscale.reference._quantize import dequantize, quantize_nvfp4, through_fp8


def best_places(values: Tensor, count: int) -> Tensor:
    """Ties go to the lower place, and NaN ranks last."""
    return (-values).sort(dim=-1, stable=True).indices[..., :count]


def _choose(choice: Tensor, top_k: int, groups: Sequence[int] | None, group_score: str) -> Tensor:
    count, kept = groups or (1, 1)
    grouped = choice.unflatten(-1, (count, -1))
    merits = grouped.gather(-1, best_places(grouped, 2 if group_score == "top2" else 1)).sum(-1)
    size = grouped.shape[-1]
    starts = best_places(merits, kept).sort().values * size
    allowed: Tensor = (starts[..., None] + torch.arange(size, device=choice.device)).flatten(-2)
    return allowed.gather(-1, best_places(choice.gather(-1, allowed), top_k))


def route(
    logits: Tensor,
    top_k: int,
    score: str,
    *,
    bias: Tensor | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    groups: Sequence[int] | None = None,
    group_score: str = "top2",
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    check_choice("reference", "group_score", group_score, ("top2", "max"))
    check_choice("reference", "score", score, ("sqrtsoftplus", "sigmoid", "softmax"))
    scores = logits.double()
    if score == "sqrtsoftplus":
        scores = torch.nn.functional.softplus(scores, threshold=40).sqrt()
    else:
        scores = scores.sigmoid() if score == "sigmoid" else scores.softmax(-1)
    if ids is None:
        ids = _choose(
            scores if bias is None else scores + bias.double(), top_k, groups, group_score
        )
    exists = (ids >= 0) & (ids < scores.shape[-1])
    weights = scores.gather(-1, ids.long().where(exists, 0)).where(exists, 0)
    if normalize:
        total = weights.sum(-1, keepdim=True)
        weights = weights / total.where(total != 0, 1)
    return weights.where(exists, 0) * scale, ids.int()


def _rounded(values: Tensor, input_format: str | None, pow2_scales: bool = True) -> Tensor:
    check_choice("reference", "input_format", input_format, (None, "bf16", "fp8", "nvfp4"))
    if input_format == "fp8":
        return through_fp8(values, values.shape[-1], pow2_scales)
    if input_format == "nvfp4":
        return dequantize(quantize_nvfp4(values.float(), global_scale="row"))
    return values if input_format is None else values.bfloat16().double()


def masked_moe(
    x: Tensor | QTensor,
    gate_up: QTensor,
    down: QTensor,
    counts: Tensor,
    *,
    layout: str = "halves",
    input_format: str | None = None,
    activation: Activation = PLAIN_SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    """With an `input_format`, a float x and h are rounded as the native layer rounds them."""
    layer = _Layer(gate_up, down, layout, input_format, activation, gate_up_bias, down_bias)
    values = layer.input_values(x)
    result = torch.zeros_like(values)
    for e, count in enumerate(counts.clamp(min=0).tolist()):
        result[e, :count] = layer.expert(e, values[e, :count])
    return result.to(out_dtype)


def moe(
    x: Tensor | QTensor,
    gate_up: QTensor,
    down: QTensor,
    weights: Tensor,
    ids: Tensor,
    *,
    layout: str = "halves",
    input_format: str | None = None,
    activation: Activation = PLAIN_SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    first_expert: int = 0,
    expert_map: Tensor | None = None,
    scale: float = 1.0,
    shared: Sequence[QTensor] | None = None,
    shared_layout: str = "halves",
    shared_input_format: str | None = None,
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    """With an `input_format`, a float x and h are rounded as the native layer rounds them.

    The shared expert's format follows from it as for plain weights there. `shared_layout` and
    `shared_input_format` stand for what packing would choose.
    """
    layer = _Layer(gate_up, down, layout, input_format, activation, gate_up_bias, down_bias)
    values = layer.input_values(x)
    local = ids.long() - first_expert
    if expert_map is not None:
        exists = (ids >= 0) & (ids < len(expert_map))
        local = expert_map[ids.long().where(exists, 0)].where(exists, -1)
    result = torch.zeros_like(values)
    for e in local.unique().tolist():
        if 0 <= e < len(down):
            is_chosen = (local == e).any(-1)
            shares = weights.double().where(local == e, 0).sum(-1)[is_chosen]
            result[is_chosen] += scale * shares[:, None] * layer.expert(e, values[is_chosen])
    if shared is not None:
        _check_shared(shared, shared_layout)
        first, second = (shared_input_format or _shared_format(w, input_format) for w in shared)
        sums = _input_values(x, first) @ dequantize(shared[0]).T
        result += _hidden(sums, shared_layout, activation, second) @ dequantize(shared[1]).T
    return result.to(out_dtype)


def routed_moe(
    x: Tensor | QTensor,
    gate_up: QTensor,
    down: QTensor,
    router: Router,
    *,
    ids: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`options` are `moe`'s. Near a tie, float32 logits may choose another expert than these."""
    if not isinstance(router, Router):
        raise bad("reference", "router", "be a Router", router)
    if not isinstance(router.weight, QTensor | Tensor):
        rule = "be a QTensor or a tensor (a PackedWeight has .unpack())"
        raise bad("reference", "the router's weight", rule, router.weight)
    routing = route(
        linear(x, router.weight),
        router.top_k,
        router.score,
        bias=router.bias,
        normalize=router.normalize,
        scale=router.scale,
        ids=ids,
    )
    return moe(x, gate_up, down, *routing, **options)


def _check_shared(shared: Sequence[QTensor], layout: str) -> None:
    check_choice("reference", "shared_layout", layout, ("halves", "interleaved"))
    is_pair = isinstance(shared, tuple | list) and len(shared) == 2
    if not is_pair or not all(isinstance(w, QTensor) and len(w.shape) == 2 for w in shared):
        raise bad("reference", "shared", "be a pair of QTensors, [2 I', H] and [H, I']", shared)


def _shared_format(w: QTensor, routed: str | None) -> str | None:
    if routed is not None and w.format == "fp8":
        return "fp8"
    return "bf16" if (w.format, routed) == ("nvfp4", "fp8") else routed


def _input_values(x: Tensor | QTensor, input_format: str | None) -> Tensor:
    if isinstance(x, Tensor):
        return _rounded(x.double(), input_format)
    return _rounded(dequantize(x), None if input_format in (None, "fp8") else "bf16")


def _activated(sums: Tensor, layout: str, rule: Activation) -> Tensor:
    if isinstance(rule, ReLU2):
        return sums.relu().square()
    gate, up = sums.chunk(2, -1) if layout == "halves" else (sums[..., ::2], sums[..., 1::2])
    if isinstance(rule, GeGLU):
        # torch's own gelu cancels to zero where the gate is far below it.
        if rule.approximate == "none":
            return gate * (-gate / math.sqrt(2)).erfc() / 2 * up
        return gate * (math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)).sigmoid() * up
    if rule.limit is not None:
        gate, up = gate.clamp(max=rule.limit), up.clamp(-rule.limit, rule.limit)
    return gate * (rule.alpha * gate).sigmoid() * (up + rule.up_offset)


def _hidden(sums: Tensor, layout: str, rule: Activation, input_format: str | None) -> Tensor:
    h = _activated(sums, layout, rule)
    if input_format is None:
        return h
    return _rounded(h.bfloat16().double(), input_format, pow2_scales=False)


@dataclasses.dataclass(frozen=True)
class _Layer:
    gate_up: QTensor
    down: QTensor
    layout: str
    input_format: str | None
    activation: Activation
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def input_values(self, x: Tensor | QTensor) -> Tensor:
        check_choice("reference", "layout", self.layout, ("halves", "interleaved"))
        check_activation("reference", self.activation)
        return _input_values(x, self.input_format)

    def expert(self, e: int, x: Tensor) -> Tensor:
        sums = x @ dequantize(self.gate_up[e]).T
        if self.gate_up_bias is not None:
            sums += self.gate_up_bias[e].double()
        h = _hidden(sums, self.layout, self.activation, self.input_format)
        result = h @ dequantize(self.down[e]).T
        return result if self.down_bias is None else result + self.down_bias[e].double()
