"""Humming as a peer, with the kernels that its own heuristics choose.

Where it has several forms, each is timed. Its expert layer is its input kernels (quantizing,
scattering and the activation) and its two products. It has no kernel that sorts the routing or sums
a token's experts, so its time includes neither.
"""

import dataclasses
import functools
import importlib
import json
import math
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import _routing
from blockscale.bench._cache import kept
from blockscale.bench._case import Call, Rival
from blockscale.bench._models import ExpertLayer
from blockscale.bench._operands import VARIANTS

_Tensors = dict[str, Tensor]
_SCALE_TYPES = {torch.float8_e4m3fn: "float8e4m3", torch.float8_e8m0fnu: "float8e8m0"}
_GROUPED_FROM = 4  # rows an expert; below it, scattering the tokens cannot pay
# It rounds to FP8 with scales of its own, so its errors are independent of the reference's.
_REQUANTIZED_TOLERANCE = 6e-2
_EXACT_TOLERANCE = 1e-2


@dataclasses.dataclass(frozen=True)
class _Form:
    format: str
    fp8_block: int | None  # channels an input scale, or 0 for a whole token; None for bfloat16
    gemm_type: str = "dense"

    @property
    def label(self) -> str:
        scales = {None: "", 0: ", a scale a token", 128: ", scales by 128"}
        return self.gemm_type + scales[self.fp8_block]

    @property
    def has_transposed_scales(self) -> bool:
        """Which it can load by TMA."""
        return self.gemm_type == "dense" and bool(self.fp8_block)


def _module(name: str) -> Any:
    return importlib.import_module(f"humming.{name}")


def _config(format: str, fp8_block: int | None, n: int, k: int, experts: int) -> Any:
    schema, traits = _module("schema"), bs.FORMATS[format]
    weights = schema.HummingWeightSchema(
        b_dtype="float4e2m1",
        bs_dtype=_SCALE_TYPES[traits.scale_dtypes[0]],
        weight_scale_group_size=traits.blocks[0][1],
        weight_scale_2_type="tensor" if traits.has_global_scale else None,
    )
    inputs = schema.HummingInputSchema(
        a_dtype="bfloat16" if fp8_block is None else "float8e4m3",
        input_scale_group_size=fp8_block or 0,
    )
    return _module("transform").prepare_layer_config(
        n, k, weights, inputs, num_experts=experts, torch_dtype=torch.bfloat16
    )


def _transform(w: bs.QTensor, fp8_block: int | None) -> _Tensors:
    n, k = w.shape[-2:]
    experts = len(w) if len(w.shape) == 3 else 0
    tensors = {"weight": w.data.view(torch.int32), "weight_scale": w.scales}
    if w.global_scale is not None:
        tensors["weight_scale_2"] = w.global_scale.flatten().expand(experts or 1).contiguous()
    config = _config(w.format, fp8_block, n, k, experts)
    transformed: _Tensors = _module("transform").transform_humming_tensors(config, tensors)
    return transformed


_dense_weight = kept(_transform)


@kept
def _expert_weights(distinct: bs.QTensor, fp8_block: int | None, experts: int) -> _Tensors:
    copied = torch.arange(experts, device=distinct.device) % len(distinct)
    return {
        name: t.view(torch.uint8)[copied].view(t.dtype) if t.element_size() == 1 else t[copied]
        for name, t in _transform(distinct, fp8_block).items()
    }


class _Product:
    """One GEMM, tuned for its number of rows."""

    def __init__(
        self, form: _Form, rows: int, n: int, k: int, experts: int, device: torch.device
    ) -> None:
        self._config = _config(form.format, form.fp8_block, n, k, experts)
        compute = {
            "gemm_type": form.gemm_type,
            "use_m_major_input_scale": form.has_transposed_scales,
        }
        tuning = _module("tune").get_heuristics_config(self._config, shape_m=rows, **compute)
        self.tile_rows: int = tuning["block_shape"][0]
        self._choice = {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tuning)}
        self._forward = _module("forward")
        locks = _module("ops").get_stream_k_locks_numel()
        self._locks = torch.zeros(locks, dtype=torch.int32, device=device)

    def compile(self) -> None:
        kernel = _module("kernel.humming").HummingKernel
        kernel.prepare_kernels(self._config.to_str(), **self._choice)

    def prepare(self, x: Tensor, **steps: Any) -> tuple[Tensor, Tensor | None]:
        """One kernel for the steps and any quantizing, or none if there is nothing to do."""
        values, by_block, by_token = self._forward.may_process_input(self._config, x, **steps)
        return values, by_token if by_block is None else by_block

    def __call__(self, x: Tensor, scales: Tensor | None, w: _Tensors, **routing: Any) -> Tensor:
        result: Tensor = self._forward.humming_forward(
            self._config, x, input_scale=scales, locks=self._locks, **w, **self._choice, **routing
        )
        return result


def _dense(form: _Form, x: Tensor | bs.QTensor, w: bs.QTensor) -> Call:
    product = _Product(form, len(x), w.shape[0], w.shape[1], 0, w.device)
    weight = _dense_weight(w, form.fp8_block)
    if isinstance(x, bs.QTensor):
        scales = torch.nn.functional.pad(x.scales.T, (0, -len(x) % 4)).contiguous()
        return Call(product, (x.data, scales, weight))
    return Call(lambda floats, tensors: product(floats, None, tensors), (x, weight))


def _warm_dense(variant: str, form: _Form, m: int, n: int, k: int, device: torch.device) -> None:
    _Product(form, m, n, k, 0, device).compile()
    chosen = VARIANTS[variant]
    floats = torch.ones(256, k, dtype=torch.bfloat16, device=device)
    _transform(chosen.quantize_weight(floats), form.fp8_block)
    if not chosen.is_x_quantized:
        product = _Product(form, m, n, k, 0, device)
        product.prepare(floats, m_major_scale=form.has_transposed_scales)


def _fp8_blocks(variant: str) -> list[int | None]:
    chosen = VARIANTS[variant]
    if chosen.input_format == "bf16":
        return [None]
    return [128] if chosen.is_x_quantized else [0, 128]


def dense(variant: str, m: int, n: int, k: int) -> tuple[Rival, ...]:
    forms = [_Form(variant.split()[0], block) for block in _fp8_blocks(variant)]
    return tuple(
        Rival(
            "Humming",
            form.label,
            functools.partial(_dense, form),
            functools.partial(_warm_dense, variant, form, m, n, k),
            _REQUANTIZED_TOLERANCE if variant.endswith("to fp8") else _EXACT_TOLERANCE,
        )
        for form in forms
    )


def _activation(rule: bs.Activation) -> dict[str, str]:
    """As a CUDA expression of the gate `a` and the up value `b`, in fast arithmetic."""
    assert isinstance(rule, bs.SwiGLU)
    gate, up = "a", "b"
    if rule.limit is not None and math.isfinite(rule.limit):
        gate, up = (
            f"fminf(a, {rule.limit:e}f)",
            f"fminf(fmaxf(b, -{rule.limit:e}f), {rule.limit:e}f)",
        )
    if rule.up_offset:
        up = f"({up} + {rule.up_offset:e}f)"
    return {
        "activation_type": "binary_interleaved",
        "activation_impl": f"__fdividef({gate}, 1.f + __expf({-rule.alpha:e}f * {gate})) * {up}",
    }


def _products(form: _Form, layer: ExpertLayer, tokens: int, device: torch.device) -> list[_Product]:
    rows = tokens * layer.top_k
    return [_Product(form, rows, n, k, layer.experts, device) for n, k in layer.weight_shapes]


def _layer(
    form: _Form,
    layer: ExpertLayer,
    x: Tensor,
    distinct: list[bs.QTensor],
    weights: Tensor,
    routings: list[Tensor],
) -> Call:
    products = gate_up, down = _products(form, layer, len(x), x.device)
    first, second = (_expert_weights(w, form.fp8_block, layer.experts) for w in distinct)
    activation = _activation(layer.activation)

    def run(scatter: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> Tensor:
        sums = gate_up(*gate_up.prepare(x, **scatter), first, **before)
        return down(*down.prepare(sums, **activation), second, **after)

    def plan(ids: Tensor) -> tuple[dict[str, Any], ...]:
        if form.gemm_type == "indexed":
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            aligned = {
                rows: dict(zip(names, _routing.align(ids, layer.experts, rows), strict=True))
                for rows in {product.tile_rows for product in products}
            }
            return {}, {"top_k": layer.top_k, **aligned[gate_up.tile_rows]}, aligned[down.tile_rows]
        order = _routing.sort(ids, layer.experts)
        groups = {"expert_layout": order.offsets}
        return {"layout": "scatter", "scatter_idx": order.places.view_as(ids)}, groups, groups

    turns = [plan(ids) for ids in routings]

    def finish(results: Tensor) -> Tensor:
        places = turns[0][0].get("scatter_idx")
        by_slot = results if places is None else results[places.flatten()]
        return _routing.weighted_sum(by_slot, weights)

    return Call(run, turns[0], turns, finish)


def _warm_layer(
    variant: str, form: _Form, layer: ExpertLayer, tokens: int, device: torch.device
) -> None:
    gate_up, down = _products(form, layer, tokens, device)
    gate_up.compile()
    down.compile()
    x = torch.ones(1, layer.hidden, dtype=torch.bfloat16, device=device)
    places = torch.arange(layer.top_k, dtype=torch.int32, device=device)[None]
    scatter = {} if form.gemm_type == "indexed" else {"layout": "scatter", "scatter_idx": places}
    gate_up.prepare(x, **scatter)
    down.prepare(x.new_ones(1, 2 * layer.width), **_activation(layer.activation))
    _transform(VARIANTS[variant].quantize_weight(x.new_ones(2, 256, 256)), form.fp8_block)


def expert_layer(
    variant: str, layer: ExpertLayer, tokens: int, tolerance: float
) -> tuple[Rival, ...]:
    is_long = tokens * layer.top_k >= _GROUPED_FROM * layer.experts
    forms = [
        _Form(variant.split()[0], block, gemm_type)
        for gemm_type in (["indexed", "grouped_contiguous"] if is_long else ["indexed"])
        for block in _fp8_blocks(variant)
    ]
    return tuple(
        Rival(
            "Humming",
            form.label,
            functools.partial(_layer, form, layer),
            functools.partial(_warm_layer, variant, form, layer, tokens),
            tolerance,
        )
        for form in forms
    )
