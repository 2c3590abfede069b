"""`linear` as one opaque operator, for the models that an engine compiles.

Dynamo cannot look into the engines' subclasses of Parameter, and vLLM stores the graphs that it
compiles. So the operator takes only the parameters and plain values, which mean the same in every
process.
"""

from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale.compat._engine_weight import FP8_BLOCK

_specs: dict[str, Any] = {}
_ones: dict[tuple[str, torch.device], Tensor] = {}  # the global scales of packed FP8, by layout


def name_layout(w: bs.PackedWeight) -> str:
    name = f"{w.format} {w.input_format} {list(w.shape)}"
    _specs[name] = w.spec
    return name


def name_weight_only_layout(w: bs.QTensor) -> str:
    """For `weight_only_linear`: FP8 in any blocks, without a global scale. Call it after each load.

    Packing FP8 only copies it, so the layer's own codes and scales stand in for the copy.
    """
    packed = bs.pack(w, input_format="bf16")
    name = f"fp8 bf16 {list(w.shape)} {w.block} {w.scales.dtype}"
    _specs[name], ones = packed.spec, packed.tensors["global_scale"]
    _ones.setdefault((name, w.device), ones).copy_(ones)  # an engine's sleep may have wiped them
    return name


def fp8_weight(codes: Tensor, scales: Tensor) -> bs.QTensor:
    return bs.QTensor("fp8", codes.data, scales.data, block=FP8_BLOCK)


def _fp8(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return bs.linear(x, fp8_weight(codes, scales), bias=bias)


def _weight_only(
    x: Tensor, codes: Tensor, scales: Tensor, layout: str, bias: Tensor | None
) -> Tensor:
    tensors = {
        "bytes": codes.data.view(torch.uint8).view(-1),
        "scales": scales.data.view(torch.int32 if scales.dtype == torch.float32 else torch.uint8),
        "global_scale": _ones[layout, codes.device],
    }
    return bs.linear(x, bs.PackedWeight(_specs[layout], tensors), bias=bias)


def _fp4(x: Tensor, packed: Tensor, layout: str, bias: Tensor | None) -> Tensor:
    return bs.linear(x, bs.PackedWeight(_specs[layout], {"bytes": packed.data}), bias=bias)


_fp8_operator = torch.library.custom_op("blockscale_engine::fp8_linear", _fp8, mutates_args=())
_fp4_operator = torch.library.custom_op("blockscale_engine::fp4_linear", _fp4, mutates_args=())
_weight_only_operator = torch.library.custom_op(
    "blockscale_engine::weight_only_linear", _weight_only, mutates_args=()
)
for _operator in (_fp8_operator, _weight_only_operator):
    _operator.register_fake(lambda x, codes, *_: x.new_empty(*x.shape[:-1], len(codes)))
_fp4_operator.register_fake(lambda x, _, name, __: x.new_empty(*x.shape[:-1], _specs[name].rows))


def fp8_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    call = torch.ops.blockscale_engine.fp8_linear if torch.compiler.is_compiling() else _fp8
    return call(x, codes, scales, bias)


def weight_only_linear(
    x: Tensor, codes: Tensor, scales: Tensor, layout: str, bias: Tensor | None
) -> Tensor:
    """By FP8 weights, as `fp8_linear`, but x is not quantized."""
    is_traced = torch.compiler.is_compiling()
    call = torch.ops.blockscale_engine.weight_only_linear if is_traced else _weight_only
    return call(x, codes, scales, layout, bias)


def fp4_linear(x: Tensor, packed: Tensor, layout: str, bias: Tensor | None) -> Tensor:
    call = torch.ops.blockscale_engine.fp4_linear if torch.compiler.is_compiling() else _fp4
    return call(x, packed, layout, bias)
