"""triton_kernels' `matmul_ogs` as a peer, for MXFP4 experts. On Hopper its inputs are bfloat16.

Its time covers both products, with the gather, the activation and the weighted sum. Its sort takes
only a power of two for top-k, so the routing is sorted outside the timing.
"""

import dataclasses
import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _routing
from blockscale.bench._cache import forget, kept
from blockscale.bench._case import Call, Rival
from blockscale.bench._models import ExpertLayer

_FEW_TOKENS = 512  # up to here its scales are laid out for four warps, and beyond for eight


def _module(name: str) -> Any:
    return importlib.import_module(f"triton_kernels.{name}")


def _laid_out(plain: Tensor, dtype: Any, choice: tuple[Any, dict[str, Any]], experts: int) -> Any:
    """Converts the distinct experts, and then repeats them."""
    tensors = _module("tensor")
    few = tensors.convert_layout(tensors.wrap_torch_tensor(plain.mT, dtype), choice[0], **choice[1])
    data = few.storage.data
    whole = data.new_empty_strided((experts, *data.shape[1:]), data.stride())
    whole.unflatten(0, (-1, len(data))).copy_(data)
    storage = dataclasses.replace(few.storage, data=whole)
    return tensors.Tensor(storage, few.dtype, [experts, *few.shape[1:]])


@kept
def _codes(distinct: bs.QTensor, experts: int) -> Any:
    choice = _module("tensor_details.layout").make_default_matmul_mxfp4_w_layout(mx_axis=1)
    return _laid_out(distinct.data, _module("tensor").FP4, choice, experts)


@kept
def _scales(distinct: bs.QTensor, experts: int, warps: int) -> Any:
    choice = _module("tensor_details.layout").make_default_matmul_mxfp4_w_scale_layout(1, warps)
    return _laid_out(distinct.scales.view(torch.uint8), None, choice, experts)


def _plan(ids: Tensor, weights: Tensor, experts: int) -> tuple[Any, ...]:
    routing, order = _module("routing"), _routing.sort(ids, experts)
    tiles = routing.compute_expt_data(order.counts, experts, ids.numel())
    return (
        routing.RoutingData(
            weights.flatten()[order.slots], order.counts, experts, ids.shape[1], tiles
        ),
        routing.GatherIndx(order.slots, order.places),
        routing.ScatterIndx(order.places, order.slots),
    )


def _layer(
    layer: ExpertLayer,
    x: Tensor,
    distinct: list[bs.QTensor],
    weights: Tensor,
    routings: list[Tensor],
) -> Call:
    from blockscale.bench._triton_activation import swiglu

    ogs, rule = _module("matmul_ogs"), layer.activation
    assert isinstance(rule, bs.SwiGLU)
    # As engines do on Hopper. Its own estimate overlooks that each expert has tiles of its own.
    ogs.update_opt_flags_constraints({"split_k": 1})
    warps = 4 if len(x) <= _FEW_TOKENS else 8
    gate_up, down = (
        functools.partial(
            ogs.matmul_ogs,
            w=_codes(w, layer.experts),
            bias=None,
            precision_config=ogs.PrecisionConfig(weight_scale=_scales(w, layer.experts, warps)),
        )
        for w in distinct
    )
    activation = ogs.FusedActivation(
        ogs.FnSpecs("blockscale_swiglu", swiglu, ("alpha", "limit", "up_offset")),
        (float(rule.alpha), float(rule.limit or math.inf), float(rule.up_offset)),
        2,
    )

    def run(routing: Any, gather: Any, scatter: Any) -> Any:
        h = gate_up(x, routing_data=routing, gather_indx=gather, fused_activation=activation)
        return down(h, routing_data=routing, scatter_indx=scatter, gammas=routing.gate_scal)

    turns = [_plan(ids, weights, layer.experts) for ids in routings]
    return Call(run, turns[0], turns)


def _warm(layer: ExpertLayer, tokens: int, device: torch.device) -> None:
    """On a whole layer, since the size of its weights selects the width of the kernels' offsets."""
    ones = functools.partial(torch.ones, dtype=torch.bfloat16, device=device)
    distinct = [bs.quantize_mxfp4(ones(1, n, k)) for n, k in layer.weight_shapes]
    ids = torch.arange(layer.top_k, dtype=torch.int32, device=device).repeat(tokens, 1)
    try:
        call = _layer(layer, ones(tokens, layer.hidden), distinct, ids.float(), [ids])
        call.function(*call.inputs)
    finally:
        forget()


def expert_layer(layer: ExpertLayer, tokens: int, tolerance: float) -> tuple[Rival, ...]:
    values = layer.experts * sum(n * k for n, k in layer.weight_shapes)
    warm_bytes = values * 17 // 32 + 4 * tokens * layer.top_k * layer.hidden
    adapt, warm = functools.partial(_layer, layer), functools.partial(_warm, layer, tokens)
    return (Rival("triton_kernels", "", adapt, warm, tolerance, warm_bytes),)
